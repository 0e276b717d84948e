// The dispatchers' kernels (core/exchange.hpp), which sort, pack, unpack and sum the rows that processes exchange. Each
// thread moves pieces of eight values, and keeps several loads in flight.
#include <cuda_fp8.h>

#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/runtime/launch.cuh"
#include "backends/cuda/runtime/with_type.cuh"
#include "core/exchange.hpp"

namespace moiety::cuda {
namespace {

constexpr int kPiece = RowFormat::kPiece;
constexpr int kThreads = 256;
constexpr int kInFlight = 4;
constexpr int kBinThreads = 1024;
constexpr int kSumThreads = 128;

template <DType Type>
struct Piece {
  static constexpr int kWords = kPiece * size_of(Type) / sizeof(uint4);
  uint4 words[kWords];

  __device__ float get(int i) const { return load_float(words, Type, i); }
  __device__ void set(int i, float value) { store_float(words, Type, i, value); }

  /// Null unless the piece can move as whole words.
  __device__ static uint4* words_in(const Strided& matrix, std::int64_t row, int column, int hidden) {
    char* at = static_cast<char*>(matrix.data) + matrix.offset(row, column) * size_of(Type);
    const bool whole = matrix.dtype == Type && matrix.column_stride == 1 && column + kPiece <= hidden &&
                       reinterpret_cast<std::uintptr_t>(at) % sizeof(uint4) == 0;
    return whole ? reinterpret_cast<uint4*>(at) : nullptr;
  }

  /// Zeros past the row's end.
  __device__ void load(const Strided& matrix, std::int64_t row, int column, int hidden) {
    if (const uint4* from = words_in(matrix, row, column, hidden)) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) words[i] = __ldcg(from + i);
    } else if (column >= hidden) {
      *this = {};
    } else {
      *this = gathered(matrix, row, column, hidden);
    }
  }

  __device__ void store(const Strided& matrix, std::int64_t row, int column, int hidden) const {
    if (uint4* to = words_in(matrix, row, column, hidden)) return store(to);
    scatter(*this, matrix, row, column, hidden);
  }

  __device__ void store(uint4* to) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) to[i] = words[i];
  }

  __device__ std::uint32_t largest() const {
    std::uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) bits = max(bits, magnitude_bits(get(i)));
    return bits;
  }

  // The rare cases stay out of line, where they cost the common one no registers.
  __device__ __noinline__ static Piece gathered(const Strided& matrix, std::int64_t row, int column, int hidden) {
    Piece piece;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) piece.set(i, column + i < hidden ? matrix.value(row, column + i) : 0);
    return piece;
  }
  __device__ __noinline__ static void scatter(Piece piece, const Strided& matrix, std::int64_t row, int column,
                                              int hidden) {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      if (column + i < hidden) matrix.set_value(row, column + i, piece.get(i));
    }
  }
};

/// Calls visit(i, column) for the pieces that a thread holds at once, from column `first` on.
template <class Visit>
__device__ __forceinline__ void for_each_piece(int first, Visit visit) {
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) visit(i, first + (i * kThreads + static_cast<int>(threadIdx.x)) * kPiece);
}
constexpr int kColumnsAtOnce = kInFlight * kThreads * kPiece;

/// Over the lanes that hold one group of so many values.
template <int kGroup>
__device__ std::uint32_t largest_of_group(std::uint32_t bits) {
#pragma unroll
  for (int distance = 1; distance < kGroup / kPiece; distance *= 2) {
    bits = max(bits, __shfl_xor_sync(kAllLanes, bits, distance));
  }
  return bits;
}

__global__ void assign_kernel(const __grid_constant__ Assignment assignment) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const std::int64_t pair = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (pair >= assignment.tokens * assignment.top_k) return;
  if (const std::uint32_t faults = assignment.assign(static_cast<int>(pair))) report(assignment.faults, faults);
}

// A block for each bin. It scans the tokens' counts: each warp writes its total to `of_warp`, and after the first
// barrier all read them. The second keeps the next round's writes from overtaking those reads.
__global__ void __launch_bounds__(kBinThreads) bin_kernel(const __grid_constant__ Binning binning) {
  __shared__ int of_warp[kBinThreads / kWarpSize];
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int bin = blockIdx.x;
  const int start = binning.start_of(bin);
  int taken = 0;
  for (int first = 0; first < binning.tokens; first += kBinThreads) {
    const int token = first + threadIdx.x;
    const Binning::Choices choices = token < binning.tokens ? binning.choices(token, bin) : Binning::Choices();
    const int own = __popc(choices.placed);
    const int up_to_lane = inclusive_sum(own);
    if (lane_index() == kWarpSize - 1) of_warp[warp_index()] = up_to_lane;
    __syncthreads();
    const int up_to_warp = inclusive_sum(of_warp[lane_index()]);
    const int before_warp = from_lane(warp_index(), up_to_warp) - last_lane(up_to_lane);
    __syncthreads();
    binning.write(token, choices, start, taken + before_warp + up_to_lane - own);
    taken += last_lane(up_to_warp);
  }
  if (threadIdx.x != 0) return;
  if (binning.counts != nullptr) binning.counts[bin] = min(taken, binning.capacity);
  if (taken > binning.capacity) report(binning.faults, kOverCapacity);
}

/// A token's rows. Lane j of every warp holds target j.
class Targets {
 public:
  __device__ Targets(const Packing& packing, int token)
      : position_(lane_index() < packing.targets ? packing.position(token, lane_index()) : kNone),
        used_(__ballot_sync(kAllLanes, position_ >= 0)) {}

  __device__ bool any() const { return used_ != 0; }
  /// The whole warp calls it, and those that are `active` get visit(position, target).
  template <class Visit>
  __device__ void for_each(bool active, Visit visit) const {
    for (unsigned left = used_; left != 0; left &= left - 1) {
      const int target = __ffs(left) - 1;
      const int position = from_lane(target, position_);
      if (active) visit(position, target);
    }
  }

 private:
  int position_;
  unsigned used_;
};

template <DType Type>
__device__ void pack_plain(const Packing& packing, const Targets& targets, int column, const Piece<Type>& piece) {
  const RowFormat& format = packing.format;
  targets.for_each(column < format.hidden, [&](int position, int target) {
    Piece<Type> values = piece;
    if (packing.weighted) {
      const float weight = packing.weights.value(blockIdx.x, target);
#pragma unroll
      for (int i = 0; i < kPiece; ++i) values.set(i, weight * piece.get(i));
    }
    values.store(format.field<uint4>(packing.rows, position, column * size_of(Type)));
  });
}

template <DType Type>
__device__ void pack_fp8(const Packing& packing, const Targets& targets, int column, const Piece<Type>& piece) {
  const RowFormat& format = packing.format;
  const float scale = fp8_scale(largest_of_group<RowFormat::kFp8Group>(piece.largest()));
  const float inverse = __frcp_rn(scale);
  const auto pair = [&](int i) -> std::uint32_t {
    return __nv_cvt_float2_to_fp8x2({piece.get(i) * inverse, piece.get(i + 1) * inverse}, __NV_SATFINITE, __NV_E4M3);
  };
  const uint2 codes{pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  targets.for_each(column < format.hidden, [&](int position, int /*target*/) {
    *format.field<uint2>(packing.rows, position, column) = codes;
    if (column % RowFormat::kFp8Group != 0) return;
    format.field<float>(packing.rows, position, format.scales)[column / RowFormat::kFp8Group] = scale;
  });
}

template <DType Type>
__device__ void pack_fp4(const Packing& packing, const Targets& targets, int column, const Piece<Type>& piece,
                         float row_scale) {
  const RowFormat& format = packing.format;
  const Fp4Scale scale(largest_of_group<RowFormat::kFp4Group>(piece.largest()), row_scale);
  std::uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < kPiece; ++i) codes |= scale.encode(piece.get(i)) << 4 * i;
  targets.for_each(column < format.hidden, [&](int position, int /*target*/) {
    *format.field<std::uint32_t>(packing.rows, position, column / 2) = codes;
    if (column % RowFormat::kFp4Group != 0) return;
    format.field<std::uint8_t>(packing.rows, position, format.scales)[column / RowFormat::kFp4Group] = scale.code;
  });
}

__device__ std::uint32_t largest_of_block(std::uint32_t bits) {
  __shared__ std::uint32_t of_warp[kThreads / kWarpSize];
  bits = __reduce_max_sync(kAllLanes, bits);
  if (lane_index() == 0) of_warp[warp_index()] = bits;
  __syncthreads();
  return __reduce_max_sync(kAllLanes, of_warp[lane_index() % (kThreads / kWarpSize)]);
}

__device__ void label_empty_rows(const Packing& packing, int bin) {
  const int parts = packing.format.top_k + 1;
  for (int i = packing.count(bin) * parts + threadIdx.x; i < packing.capacity * parts; i += kThreads) {
    packing.label(bin * packing.capacity + i / parts, kNone, i % parts);
  }
}

// A block for each token, then one for each bin.
template <Payload kPayload, DType Type>
__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ Packing packing) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const RowFormat& format = packing.format;
  const int token = blockIdx.x;
  if (token >= packing.tokens) return label_empty_rows(packing, token - packing.tokens);
  const Targets targets(packing, token);
  if (!targets.any()) return;

  Piece<Type> pieces[kInFlight];
  const auto load = [&](int first) {
    for_each_piece(first, [&](int i, int column) { pieces[i].load(packing.input, token, column, format.hidden); });
  };
  // The search for the row's scale goes backwards, so that it ends with the first columns in hand.
  std::uint32_t largest = 0;
  const int last = kPayload == Payload::kNvfp4 ? (format.hidden - 1) / kColumnsAtOnce * kColumnsAtOnce : 0;
  for (int first = last; first >= 0; first -= kColumnsAtOnce) {
    load(first);
    for_each_piece(first, [&](int i, int /*column*/) { largest = max(largest, pieces[i].largest()); });
  }
  const float row_scale = kPayload == Payload::kNvfp4 ? fp4_row_scale(largest_of_block(largest)) : 0;

  for (int first = 0; first < format.hidden; first += kColumnsAtOnce) {
    if (first > 0) load(first);
    for_each_piece(first, [&](int i, int column) {
      if (column - lane_index() * kPiece >= format.hidden) return;
      if constexpr (kPayload == Payload::kPlain) pack_plain(packing, targets, column, pieces[i]);
      if constexpr (kPayload == Payload::kFp8) pack_fp8(packing, targets, column, pieces[i]);
      if constexpr (kPayload == Payload::kNvfp4) pack_fp4(packing, targets, column, pieces[i], row_scale);
    });
  }
  const int part = kThreads - 1 - threadIdx.x;  // the last warps have the fewest values
  if (first_lane(part) - kWarpSize >= format.top_k) return;
  targets.for_each(part <= format.top_k, [&](int position, int /*target*/) {
    packing.label(position, token, part);
    if (kPayload == Payload::kNvfp4) *format.field<float>(packing.rows, position, format.row_scale) = row_scale;
  });
}

/// Copies E2M1's fields into an f16's, which gives the value times 2^-14.
__device__ float from_e2m1_over_2_to_14(std::uint32_t code) {
  return from_f16(static_cast<std::uint16_t>((code & 8) << 12 | (code & 7) << 9));
}

// A block for each row.
template <Payload kPayload, DType Type>
__global__ void __launch_bounds__(kThreads) unpack_kernel(const __grid_constant__ Unpacking unpacking) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const RowFormat& format = unpacking.format;
  std::byte* row = format.field<std::byte>(unpacking.rows, blockIdx.x, 0);
  const int id = lane_index() < format.top_k ? format.field<int>(row, 0, format.ids)[lane_index()] : kNone;
  if (__all_sync(kAllLanes, id < 0)) return;
  const float row_scale = kPayload == Payload::kNvfp4 ? *format.field<float>(row, 0, format.row_scale) : 0;

  for (int first = 0; first < format.hidden; first += kColumnsAtOnce) {
    uint2 codes[kInFlight];
    float scales[kInFlight];
    for_each_piece(first, [&](int i, int column) {
      column = min(column, (format.hidden - 1) / kPiece * kPiece);
      if constexpr (kPayload == Payload::kFp8) {
        codes[i] = *format.field<uint2>(row, 0, column);
        scales[i] = format.field<float>(row, 0, format.scales)[column / RowFormat::kFp8Group];
      } else {
        codes[i].x = *format.field<std::uint32_t>(row, 0, column / 2);
        codes[i].y = format.field<std::uint8_t>(row, 0, format.scales)[column / RowFormat::kFp4Group];
      }
    });
    for_each_piece(first, [&](int i, int column) {
      if (column >= format.hidden) return;
      Piece<Type> piece;
      if constexpr (kPayload == Payload::kFp8) {
#pragma unroll
        for (int j = 0; j < kPiece; j += 2) {
          const std::uint32_t two = (j < 4 ? codes[i].x : codes[i].y) >> j % 4 * 8 & 0xFFFF;
          const float2 values = __half22float2(__nv_cvt_fp8x2_to_halfraw2(two, __NV_E4M3));
          piece.set(j, values.x * scales[i]);
          piece.set(j + 1, values.y * scales[i]);
        }
      } else {
        const float scale = from_e4m3(codes[i].y) * row_scale;
#pragma unroll
        for (int j = 0; j < kPiece; ++j) piece.set(j, from_e2m1_over_2_to_14(codes[i].x >> 4 * j) * 0x1p14F * scale);
      }
      piece.store(unpacking.output, blockIdx.x, column, format.hidden);
    });
  }
}

// `blocks_per_row` blocks for each token.
template <DType Type>
__global__ void __launch_bounds__(kSumThreads) sum_kernel(const __grid_constant__ Summation sum, int blocks_per_row) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int token = blockIdx.x / blocks_per_row;
  const int column = (blockIdx.x % blocks_per_row * kSumThreads + threadIdx.x) * kPiece;
  float sums[kPiece] = {};
  const auto add = [&](const auto& piece, float weight) {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) sums[i] = fmaf(weight, piece.get(i), sums[i]);
  };

  bool empty = true;
  for (int first = 0; first < sum.terms; first += kWarpSize) {
    // Each lane looks up one term.
    const int term = first + lane_index();
    const int position = term < sum.terms ? sum.position(token, term) : kNone;
    const float weight = position >= 0 && sum.weights ? sum.weights.value(token, term) : 1;
    if (__any_sync(kAllLanes, position == kOverflow)) {
#pragma unroll
      for (float& value : sums) value = NAN;
    }
    empty = empty && __all_sync(kAllLanes, position == kNone);
    for (unsigned left = __ballot_sync(kAllLanes, position >= 0); left != 0;) {
      Piece<Type> pieces[kInFlight];
      int lanes[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, left &= left - 1) {
        lanes[i] = __ffs(left) - 1;
        if (lanes[i] >= 0) pieces[i].load(sum.rows, from_lane(lanes[i], position), column, sum.hidden);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (lanes[i] >= 0) add(pieces[i], __shfl_sync(kAllLanes, weight, lanes[i]));
      }
    }
  }
  if (column >= sum.hidden || (empty && sum.skips_empty)) return;
  if (sum.addend) {
    Piece<DType::kF32> piece;
    piece.load(sum.addend, token, column, sum.hidden);
    add(piece, 1);
  }
  with_float_type(sum.output.dtype, [&](auto dtype) {
    Piece<decltype(dtype)::value> piece;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) piece.set(i, sums[i]);
    piece.store(sum.output, token, column, sum.hidden);
  });
}

template <class Kernel>
Kernel by_dtype(DType dtype, Kernel bf16, Kernel f16, Kernel f32) {
  return dtype == DType::kBF16 ? bf16 : dtype == DType::kF16 ? f16 : f32;
}
template <Payload kPayload>
auto packer(DType dtype) {
  return by_dtype(dtype, pack_kernel<kPayload, DType::kBF16>, pack_kernel<kPayload, DType::kF16>,
                  pack_kernel<kPayload, DType::kF32>);
}
template <Payload kPayload>
auto unpacker(DType dtype) {
  return by_dtype(dtype, unpack_kernel<kPayload, DType::kBF16>, unpack_kernel<kPayload, DType::kF16>,
                  unpack_kernel<kPayload, DType::kF32>);
}

template <class... Args>
void launch_blocks(void (*kernel)(Args...), std::int64_t blocks, int threads, const KernelLaunch& on,
                   const std::type_identity_t<Args>&... args) {
  if (blocks == 0) return;
  const DeviceGuard guard(on.device.index);
  launch(kernel, {dim3(static_cast<unsigned>(blocks)), threads}, on.stream, args...);
}

class CudaKernels final : public ExchangeKernels {
 public:
  void run(const Assignment& assignment, const KernelLaunch& on) const override {
    launch_blocks(assign_kernel, ceil_div(std::int64_t{assignment.tokens} * assignment.top_k, kThreads), kThreads, on,
                  assignment);
  }

  void run(const Binning& binning, const KernelLaunch& on) const override {
    launch_blocks(bin_kernel, binning.bins, kBinThreads, on, binning);
  }

  void run(const Packing& packing, const KernelLaunch& on) const override {
    const RowFormat& format = packing.format;
    const auto kernel = format.payload == Payload::kPlain ? packer<Payload::kPlain>(format.dtype)
                        : format.payload == Payload::kFp8 ? packer<Payload::kFp8>(format.dtype)
                                                          : packer<Payload::kNvfp4>(format.dtype);
    launch_blocks(kernel, packing.tokens + packing.bins, kThreads, on, packing);
  }

  void run(const Unpacking& unpacking, const KernelLaunch& on) const override {
    const RowFormat& format = unpacking.format;
    const auto kernel = format.payload == Payload::kFp8 ? unpacker<Payload::kFp8>(format.dtype)
                                                        : unpacker<Payload::kNvfp4>(format.dtype);
    launch_blocks(kernel, unpacking.count, kThreads, on, unpacking);
  }

  void run(const Summation& sum, const KernelLaunch& on) const override {
    const int blocks_per_row = ceil_div(sum.hidden, kSumThreads * kPiece);
    const auto kernel =
        by_dtype(sum.rows.dtype, sum_kernel<DType::kBF16>, sum_kernel<DType::kF16>, sum_kernel<DType::kF32>);
    launch_blocks(kernel, std::int64_t{sum.tokens} * blocks_per_row, kSumThreads, on, sum, blocks_per_row);
  }
};

}  // namespace
}  // namespace moiety::cuda

const moiety::ExchangeKernels& moiety::cuda_exchange_kernels() {
  static const auto& kernels = *new cuda::CudaKernels;
  return kernels;
}
