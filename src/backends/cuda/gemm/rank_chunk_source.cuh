#pragma once

#include "backends/cuda/params/experts_params.hpp"

namespace moiety::cuda {

/// A `RankChunk` with its addresses worked out.
struct alignas(16) RankChunkSource {
  const char* matrices[2];  // B's sixteen columns for each matrix, or null; or else A's sixteen rows in [0]
  int pitch;                // bytes
  float scale;
  std::int16_t plane;  // its index on the first axis of GemmParams::shrunk
  std::int16_t ranks;  // 16, or fewer in an adapter's last chunk
  std::int16_t low;
  std::int16_t high;
};

/// `factors` are those of the first matrix that the chunk serves.
template <bool OfA>
__device__ __forceinline__ RankChunkSource source_of(const ExpertsParams& params, const GemmParams& gemm, int expert,
                                                     RankChunk rank_chunk, const Factors factors) {
  constexpr int kElementBytes = 2;
  const bool second = rank_chunk.matrices == 2;
  const int first_rank = rank_chunk.index * kChunkRanks;
  RankChunkSource source{
      .scale = factors.scale,
      .plane = static_cast<std::int16_t>(rank_chunk.index + (second ? gemm.rank_chunks_per_row / 2 : 0)),
      .ranks =
          static_cast<std::int16_t>(min(params.slots.rank_of(rank_chunk.slot, factors.rank) - first_rank, kChunkRanks)),
      .low = rank_chunk.low,
      .high = rank_chunk.high};
  const auto at = [&](const void* base, std::int64_t expert_stride, std::int64_t offset) {
    return static_cast<const char*>(base) + (expert * expert_stride + offset) * kElementBytes;
  };
  if constexpr (OfA) {
    source.matrices[0] = at(factors.a, factors.a_expert_stride, std::int64_t{first_rank} * factors.a_row_stride);
    source.pitch = factors.a_row_stride * kElementBytes;
  } else {
    const char* b = at(factors.b, factors.b_expert_stride, first_rank);
    source.matrices[0] = second ? nullptr : b;
    source.matrices[1] = second ? b : nullptr;
    if (rank_chunk.matrices == 3) {
      const Factors& other = gemm.factors[1][rank_chunk.slot];
      source.matrices[1] = at(other.b, other.b_expert_stride, first_rank);
    }
    source.pitch = factors.b_row_stride * kElementBytes;
  }
  return source;
}

}  // namespace moiety::cuda
