// What the shrink and the expand share. Both multiply with mma.sync, straight from global memory. A tile's tokens are
// the M side, so lane 4 g + q holds rows g and g + 8. The MMA's K and N are permuted, on both of its operands alike, so
// that a lane's values are adjacent.
#pragma once

#include "backends/cuda/arch/cached_loads.cuh"
#include "backends/cuda/arch/mma.cuh"
#include "backends/cuda/arch/sm80.cuh"
#include "backends/cuda/linear/window.cuh"
#include "backends/cuda/lora/low_rank.cuh"
#include "backends/cuda/runtime/carveout.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {

inline constexpr int kThreads = kWindowTokens;
inline constexpr int kChunkValues = kUpdateTileTokens * kUpdateChunkRanks;
static_assert(kChunkValues == kThreads);  // a thread adds up one rank of one token
inline constexpr int kStep = 32;          // inputs or columns: an octet for each of a row's four lanes

__device__ __forceinline__ int lane_row() { return lane_index() / 4; }
__device__ __forceinline__ int lane_in_row() { return lane_index() % 4; }

// Of a word's two values. What lies past a factor's end may be NaN, so it is cleared and never multiplied by zero.
__device__ __forceinline__ unsigned keep_first(int count, unsigned word) {
  return count >= 2 ? word : count == 1 ? word & 0xFFFF : 0;
}

__device__ __forceinline__ const std::uint16_t* row_at(const void* matrix, std::int64_t row, std::int64_t stride) {
  return static_cast<const std::uint16_t*>(matrix) + row * stride;
}

template <DType kType>
__device__ __forceinline__ uint4 narrowed(const Octet& octet) {
  const float* values = octet.values;
  return {arch::pack<kType>(values[0], values[1]), arch::pack<kType>(values[2], values[3]),
          arch::pack<kType>(values[4], values[5]), arch::pack<kType>(values[6], values[7])};
}

// Those of the first input piece. Each further piece follows kUpdateChunkRanks later.
__device__ __forceinline__ float* partial_sum_of(const UpdateParams& params, int output, int token, int rank) {
  const std::int64_t row =
      std::int64_t{rank / kUpdateChunkRanks * params.output_count + output} * params.tokens + token;
  return params.partial_sums + row * params.input_pieces * kUpdateChunkRanks + rank % kUpdateChunkRanks;
}

/// Both kernels of an update ask for this much of the shared memory, so that an SM can hold blocks of both. The rest is
/// L1, which keeps the factors.
inline constexpr int kSharedPercent = 40;

using UpdateKernel = void (*)(UpdateParams);

inline void launch_over_windows(UpdateKernel kernel, const UpdateParams& params, const UpdateLaunch& how) {
  const dim3 grid(how.pieces, how.shares, ceil_div(params.tokens, kWindowTokens));
  launch(kernel, {grid, kThreads}, how.stream, params);
}

}  // namespace moiety::cuda
