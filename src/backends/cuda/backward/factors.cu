// A warp multiplies 64 features of the wide rows by sixteen ranks of the shrunk ones, with the rows along the MMA's K.
// It is bound by memory, and an adapter may have only a few rows of an expert. So the operands go straight from global
// memory to registers, and nothing is shared that would limit the number of warps.
#include <algorithm>

#include "backends/cuda/arch/mma.cuh"
#include "backends/cuda/arch/sm80.cuh"
#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/backward/factors.hpp"
#include "backends/cuda/runtime/launch.cuh"
#include "backends/cuda/runtime/with_type.cuh"

namespace moiety::cuda {
namespace {

constexpr int kThreads = FactorLaunch::kWarps * kWarpSize;
static_assert(sizeof(FactorLaunch) <= 4096, "the limit on a kernel's parameters");

/// A lane's sums for one chunk: the ranks 2 (lane / 4) and the next, by the sixteen features from 16 (lane % 4) on.
struct ChunkSums {
  float values[8][4];

  __device__ __forceinline__ float& at(int rank, int feature) { return values[feature % 8][2 * rank + feature / 8]; }
};

__device__ __forceinline__ std::uint32_t low_halves(std::uint32_t a, std::uint32_t b) {
  return __byte_perm(a, b, 0x5410);
}
__device__ __forceinline__ std::uint32_t high_halves(std::uint32_t a, std::uint32_t b) {
  return __byte_perm(a, b, 0x7632);
}

/// Sixteen rows. A lane has four of them: eight features of each wide row, and two ranks of each shrunk one.
struct SixteenRows {
  uint4 wide[4];
  std::uint32_t shrunk[2][4];

  template <DType Type>
  __device__ __forceinline__ void multiply(int chunk, ChunkSums& sums) const {
    const std::uint32_t(&ranks)[4] = shrunk[chunk];
    const uint4 a{low_halves(ranks[0], ranks[1]), high_halves(ranks[0], ranks[1]), low_halves(ranks[2], ranks[3]),
                  high_halves(ranks[2], ranks[3])};
#pragma unroll
    for (int feature = 0; feature < 8; ++feature) {
      const auto of_two = [&](int row) {
        const auto word = [&](int of) { return reinterpret_cast<const std::uint32_t*>(&wide[of])[feature / 2]; };
        return feature % 2 == 0 ? low_halves(word(row), word(row + 1)) : high_halves(word(row), word(row + 1));
      };
      arch::mma<Type>(sums.values[feature], a, {of_two(0), of_two(2)});
    }
  }
};

/// Which features and which expert or piece a warp has.
struct WarpPlace {
  const FactorJob& job;
  const FactorRows& rows;
  int unit;
  int first_feature;
};

// Consecutive blocks take the same features of different experts, so that they share the tokens' rows in L2.
__device__ __forceinline__ WarpPlace find_place(const FactorLaunch& launch) {
  int index = 0;
  while (blockIdx.x >= launch.jobs[index].end_block) ++index;
  const FactorJob& job = launch.jobs[index];
  const int block = blockIdx.x - (index == 0 ? 0 : launch.jobs[index - 1].end_block);
  const int units = job.pieces > 0 ? job.pieces : launch.experts;
  return {job, launch.rows[job.rows], block % units,
          block / units * kFactorBlockFeatures + warp_index() * FactorLaunch::kWarpFeatures};
}

template <DType Type>
class RowSummer {
 public:
  __device__ __forceinline__ RowSummer(const FactorLaunch& launch, const WarpPlace& place)
      : launch_(launch), place_(place) {
    const FactorRows& rows = place.rows;
    const int slot = place.job.slot;
    const bool once = rows.factors[1] != nullptr && shrinks_once(rows.factors[0][slot], rows.factors[1][slot]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const GradientChunk& chunk = place.job.chunks[i];
      // Where one shrink serves gate and up, its rows already hold both terms of their A. The batch may limit the rank,
      // and then the further planes were never written.
      const bool wanted = chunk.to != nullptr && !(i == 1 && once && place.job.adds_chunks) &&
                          chunk.index * kChunkRanks < launch.slots.rank_of(slot, rows.factors[chunk.matrix][slot].rank);
      const int plane = chunk.index + (chunk.matrix == 1 && !once ? rows.planes_per_matrix : 0);
      shrunk_[i] = wanted ? reinterpret_cast<const std::uint32_t*>(rows.shrunk) +
                                std::int64_t{plane} * launch.set_rows * (kChunkRanks / 2) + lane_index() / 4
                          : nullptr;
    }
  }

  /// Adds part `part` of `parts` of an expert's rows.
  __device__ __forceinline__ void add(int expert, int part, int parts, ChunkSums (&sums)[2]) const {
    const int* bounds = launch_.first_rows + expert * (launch_.bins + 1) + place_.job.slot + 1;
    const int each = round_up(ceil_div(bounds[1] - bounds[0], parts), kWarpSize);
    const int begin = bounds[0] + part * each;
    const int end = min(begin + each, bounds[1]);
    int next_source = source_of(begin + lane_index(), end);
#pragma unroll 1
    for (int first = begin; first < end; first += kWarpSize) {
      const int source = next_source;
      next_source = source_of(first + kWarpSize + lane_index(), end);
      const SixteenRows rows[2] = {load(first, 0, end, source), load(first, 16, end, source)};
#pragma unroll
      for (const SixteenRows& sixteen : rows) {
        sixteen.multiply<Type>(0, sums[0]);
        if (shrunk_[1] != nullptr) sixteen.multiply<Type>(1, sums[1]);
      }
    }
  }

 private:
  __device__ __forceinline__ int source_of(int row, int end) const {
    return place_.rows.wide_of_row != nullptr && row < end ? place_.rows.wide_of_row[row] : row;
  }

  /// Rows past the end are zeros on both sides, since they may be another adapter's NaN.
  __device__ __forceinline__ SixteenRows load(int first, int offset, int end, int source) const {
    const Rows& wide = place_.rows.wide;
    const int feature = place_.first_feature + lane_index() / 4 * 8;
    SixteenRows loaded;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int lane = offset + i * 4 + lane_index() % 4;
      const bool present = first + lane < end;
      const void* from = arch::row_address(wide.data + feature, from_lane(lane, source), wide.pitch * 2);
      loaded.wide[i] = present && feature < place_.rows.features ? __ldcg(static_cast<const uint4*>(from)) : uint4{};
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk) {
        const std::uint32_t* shrunk = shrunk_[chunk];
        loaded.shrunk[chunk][i] = present && shrunk != nullptr ? shrunk[(first + lane) * (kChunkRanks / 2)] : 0;
      }
    }
    return loaded;
  }

  const FactorLaunch& launch_;
  const WarpPlace& place_;
  const std::uint32_t* shrunk_[2];
};

/// Writes, or adds to, `Count` values that lie side by side and are aligned to their size.
template <DType Type, int Count, class Value>
__device__ __forceinline__ void store_run(void* to, bool accumulates, Value value) {
  struct alignas(Count * size_of(Type)) Run {
    std::uint8_t bytes[Count * size_of(Type)];
  } run{};
  if (accumulates) run = *static_cast<Run*>(to);
#pragma unroll
  for (int i = 0; i < Count; ++i) store_float(&run, Type, i, load_float(&run, Type, i) + value(i));
  *static_cast<Run*>(to) = run;
}

/// A's gradient usually has its features side by side, and B's its ranks.
template <DType Type>
__device__ __forceinline__ void store_sums(const GradientChunk& chunk, int expert, int first_feature, int features,
                                           bool accumulates, ChunkSums& sums) {
  constexpr int kBytes = size_of(Type);
  const int rank = lane_index() / 4 * 2;
  const int feature = first_feature + lane_index() % 4 * 16;
  const std::int64_t rank_pitch = chunk.rank_stride * kBytes;
  const std::int64_t feature_pitch = chunk.feature_stride * kBytes;
  char* to = static_cast<char*>(chunk.to) + expert * chunk.expert_stride * kBytes + rank * rank_pitch +
             feature * feature_pitch;
  const auto address = reinterpret_cast<std::intptr_t>(to);
  const bool whole = rank + 2 <= chunk.ranks && feature + 16 <= features;
  if (whole && chunk.feature_stride == 1 && (address | rank_pitch) % 16 == 0) {
    constexpr int kRun = 16 / kBytes;
#pragma unroll
    for (int i = 0; i < 32; i += kRun) {
      store_run<Type, kRun>(to + i / 16 * rank_pitch + i % 16 * kBytes, accumulates,
                            [&](int j) { return sums.at(i / 16, i % 16 + j); });
    }
  } else if (whole && chunk.rank_stride == 1 && (address | feature_pitch) % (2 * kBytes) == 0) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      store_run<Type, 2>(to + i * feature_pitch, accumulates, [&](int j) { return sums.at(j, i); });
    }
  } else {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      if (rank + i / 16 >= chunk.ranks || feature + i % 16 >= features) continue;
      store_run<Type, 1>(to + i / 16 * rank_pitch + i % 16 * feature_pitch, accumulates,
                         [&](int /*j*/) { return sums.at(i / 16, i % 16); });
    }
  }
}

__device__ __forceinline__ int partial_pitch(const FactorRows& rows) {
  return round_up(rows.features, FactorLaunch::kWarpFeatures);
}

template <DType Type>
__global__ void __launch_bounds__(kThreads, 3) factors_kernel(const __grid_constant__ FactorLaunch launch) {
  const WarpPlace place = find_place(launch);
  const FactorJob& job = place.job;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (place.first_feature >= place.rows.features) return;
  ChunkSums sums[2] = {};
  const RowSummer<Type> summer(launch, place);
  // A piece takes several experts, or a part of one.
  const int parts = max(job.pieces / launch.experts, 1);
  const int step = job.pieces > 0 ? job.pieces : launch.experts;
  for (int unit = place.unit; unit < launch.experts * parts; unit += step) {
    summer.add(unit / parts, unit % parts, parts, sums);
  }

  if (job.adds_chunks) {
#pragma unroll
    for (int i = 0; i < 32; ++i) sums[0].values[i / 4][i % 4] += sums[1].values[i / 4][i % 4];
  }
  const int chunks = job.adds_chunks || job.chunks[1].to == nullptr ? 1 : 2;
#pragma unroll 1
  for (int i = 0; i < chunks; ++i, sums[0] = sums[1]) {
    const bool partial = job.pieces > 1;
    const int pitch = partial_pitch(place.rows);
    const GradientChunk chunk = partial ? GradientChunk{.to = job.partials + i * kChunkRanks * pitch,
                                                        .expert_stride = 2 * kChunkRanks * pitch,
                                                        .rank_stride = pitch,
                                                        .feature_stride = 1,
                                                        .dtype = DType::kF32,
                                                        .ranks = kChunkRanks}
                                        : job.chunks[i];
    with_float_type(chunk.dtype, [&](auto type) {
      store_sums<type.value>(chunk, place.unit, place.first_feature, partial ? pitch : place.rows.features,
                             launch.accumulates && !partial, sums[0]);
    });
  }
}

/// A thread for each value of each job's two chunks.
__global__ void __launch_bounds__(kThreads) sum_pieces_kernel(const __grid_constant__ FactorLaunch launch) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const FactorJob& job = launch.jobs[blockIdx.z];
  const FactorRows& rows = launch.rows[job.rows];
  const GradientChunk& chunk = job.chunks[blockIdx.y / kChunkRanks];
  const int rank = blockIdx.y % kChunkRanks;
  const int feature = blockIdx.x * kThreads + threadIdx.x;
  const bool added = job.adds_chunks && blockIdx.y >= kChunkRanks;
  if (job.pieces <= 1 || chunk.to == nullptr || added || rank >= chunk.ranks || feature >= rows.features) return;
  const std::int64_t at = rank * chunk.rank_stride + feature * chunk.feature_stride;
  float sum = launch.accumulates ? load_float(chunk.to, chunk.dtype, at) : 0;
#pragma unroll 8
  for (int piece = 0; piece < job.pieces; ++piece) {
    sum += job.partials[(piece * 2 * kChunkRanks + blockIdx.y) * partial_pitch(rows) + feature];
  }
  store_float(chunk.to, chunk.dtype, at, sum);
}

}  // namespace

void launch_factor_gradients(const FactorLaunch& jobs, Stream stream) {
  launch(jobs.dtype == DType::kBF16 ? factors_kernel<DType::kBF16> : factors_kernel<DType::kF16>,
         {dim3(jobs.jobs[jobs.count - 1].end_block), kThreads}, stream, jobs);
  int features = 0;
  for (const FactorJob& job : std::span(jobs.jobs, jobs.count)) {
    if (job.pieces > 1) features = std::max(features, jobs.rows[job.rows].features);
  }
  if (features == 0) return;
  launch(sum_pieces_kernel, {dim3(ceil_div(features, kThreads), 2 * kChunkRanks, jobs.count), kThreads}, stream, jobs);
}

}  // namespace moiety::cuda
