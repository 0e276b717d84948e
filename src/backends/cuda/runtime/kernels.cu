// These may write weights, factors and tables, which later kernels read before they wait for the previous kernel. So
// none of them lets the next kernel start early.
#include <algorithm>
#include <cstring>
#include <type_traits>
#include <vector>

#include "backends/cuda/runtime/kernels.hpp"
#include "backends/cuda/runtime/launch.cuh"
#include "backends/cuda/runtime/pieces.hpp"
#include "backends/cuda/runtime/with_type.cuh"
#include "core/numeric.hpp"

namespace moiety::cuda {
namespace {

static_assert(sizeof(PieceBatch) + 2 * sizeof(void*) <= 4096, "the limit on a kernel's parameters");

template <DType kType>
using Stored = std::conditional_t<
    kType == DType::kF32, float,
    std::conditional_t<kType == DType::kI64, std::int64_t,
                       std::conditional_t<kType == DType::kI32, std::int32_t,
                                          std::conditional_t<kType == DType::kU8, std::uint8_t, std::uint16_t>>>>;

template <DType kType>
struct alignas(run_alignment(size_of(kType))) Run {
  Stored<kType> values[kRunLength];
};

// Where this thread's run lies, in elements from the piece's start.
struct Place {
  const Piece& piece;
  bool exists;
  std::int64_t to = 0;
  std::int64_t from = 0;
};

__device__ __forceinline__ Place find_place(const PieceBatch& batch) {
  int index = 0;
  while (blockIdx.x >= batch.block_ends[index]) ++index;
  const Piece& piece = batch.pieces[index];
  const unsigned block = blockIdx.x - (index == 0 ? 0 : batch.block_ends[index - 1]);
  std::uint64_t rest = std::uint64_t{block} * kRunsPerBlock + threadIdx.x;
  Place place{piece, rest < static_cast<std::uint64_t>(piece.runs)};
#pragma unroll 1
  for (int i = 0; i < piece.axis_count; ++i) {
    const Piece::Axis& axis = piece.axes[i];
    const std::uint64_t outer = i + 1 < piece.axis_count ? rest / axis.size : 0;
    const auto position = static_cast<std::int64_t>(rest - outer * axis.size);
    place.to += position * axis.to_stride;
    place.from += position * axis.from_stride;
    rest = outer;
  }
  return place;
}

// Past the run's length it holds zeros.
template <DType kType>
__device__ __forceinline__ Run<kType> read_run(const Place& place) {
  const Piece& piece = place.piece;
  const auto* from = static_cast<const Stored<kType>*>(piece.from.data) + place.from;
  if (piece.from.packed) return *reinterpret_cast<const Run<kType>*>(from);
  Run<kType> run;
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) run.values[i] = i < piece.run_length ? from[i * piece.from.step] : 0;
  return run;
}

template <DType kType>
__device__ __forceinline__ void write_run(const Place& place, const Run<kType>& run) {
  const Piece& piece = place.piece;
  auto* to = static_cast<Stored<kType>*>(piece.to.data) + place.to;
  if (piece.to.packed) {
    *reinterpret_cast<Run<kType>*>(to) = run;
    return;
  }
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) {
    if (i < piece.run_length) to[i * piece.to.step] = run.values[i];
  }
}

template <DType kTo, DType kFrom>
__device__ __forceinline__ Run<kTo> converted(const Run<kFrom>& from) {
  Run<kTo> to;
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) {
    if constexpr (is_float(kTo) && kTo != kFrom) {
      store_float(to.values, kTo, i, load_float(from.values, kFrom, i));
    } else {
      to.values[i] = static_cast<Stored<kTo>>(from.values[i]);
    }
  }
  return to;
}

template <DType... kTypes>
__device__ __forceinline__ void copy_among(const Place& place) {
  with_type<kTypes...>(place.piece.from.dtype, [&](auto from_type) {
    constexpr DType kFrom = decltype(from_type)::value;
    const Run<kFrom> run = read_run<kFrom>(place);
    with_type<kTypes...>(place.piece.to.dtype,
                         [&](auto to_type) { write_run(place, converted<decltype(to_type)::value>(run)); });
  });
}

__global__ void __launch_bounds__(kRunsPerBlock) copy_kernel(const __grid_constant__ PieceBatch batch) {
  const Place place = find_place(batch);
  wait_for_previous_kernel();
  if (!place.exists) return;
  if (is_float(place.piece.from.dtype)) {
    copy_among<DType::kBF16, DType::kF32, DType::kF16>(place);
  } else {
    copy_among<DType::kI32, DType::kI64, DType::kU8>(place);
  }
}

__global__ void __launch_bounds__(kRunsPerBlock)
    find_non_finite_kernel(const __grid_constant__ PieceBatch batch, DType dtype, std::uint8_t* found) {
  const Place place = find_place(batch);
  wait_for_previous_kernel();
  if (!place.exists) return;
  with_float_type(place.piece.from.dtype, [&](auto type) {
    const Run<DType::kF32> run = converted<DType::kF32>(read_run<decltype(type)::value>(place));
    bool finite = true;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) finite &= is_finite_as(dtype, run.values[i]);
    if (!finite) found[place.piece.transfer] = 1;
  });
}

// Patch i writes words[word_ends[i - 1]] up to words[word_ends[i]].
struct PatchBatch {
  static constexpr int kMaxPatches = 16;
  static constexpr int kMaxWords = 192;

  std::uint32_t* to[kMaxPatches];
  int word_ends[kMaxPatches];
  std::uint32_t words[kMaxWords];
  int count;
};

__global__ void patch_kernel(const __grid_constant__ PatchBatch batch) {
  wait_for_previous_kernel();
  for (int i = 0, begin = 0; i < batch.count; begin = batch.word_ends[i++]) {
    for (int word = begin + threadIdx.x; word < batch.word_ends[i]; word += blockDim.x) {
      batch.to[i][word - begin] = batch.words[word];
    }
    __syncthreads();  // where patches overlap, the later one wins
  }
}

LaunchShape shape_of(const PieceBatch& batch) { return {dim3(batch.blocks()), kRunsPerBlock}; }

}  // namespace

void launch_copy(std::span<const Transfer> transfers, Stream stream) {
  // It captures so little that std::function does not allocate.
  for_each_batch(transfers, [stream](const PieceBatch& batch) { launch(copy_kernel, shape_of(batch), stream, batch); });
}

void launch_find_non_finite(std::span<const TensorView> tensors, DType dtype, std::uint8_t* found, Stream stream) {
  std::vector<Transfer> walks;
  for (const TensorView& tensor : tensors) walks.push_back({tensor, tensor});
  for_each_batch(walks, [&](const PieceBatch& batch) {
    launch(find_non_finite_kernel, shape_of(batch), stream, batch, dtype, found);
  });
}

void launch_patch(std::span<const Patch> patches, Stream stream) {
  PatchBatch batch{};
  int used = 0;
  const auto flush = [&] {
    if (batch.count > 0) launch(patch_kernel, {dim3(1), 32}, stream, batch);
    batch.count = used = 0;
  };
  for (const Patch& patch : patches) {
    for (std::size_t done = 0; done < patch.bytes / 4;) {
      if (batch.count == PatchBatch::kMaxPatches || used == PatchBatch::kMaxWords) flush();
      const std::size_t words = std::min<std::size_t>(patch.bytes / 4 - done, PatchBatch::kMaxWords - used);
      std::memcpy(batch.words + used, static_cast<const std::byte*>(patch.from) + 4 * done, 4 * words);
      used += static_cast<int>(words);
      batch.to[batch.count] = static_cast<std::uint32_t*>(patch.to) + done;
      batch.word_ends[batch.count++] = used;
      done += words;
    }
  }
  flush();
}

}  // namespace moiety::cuda
