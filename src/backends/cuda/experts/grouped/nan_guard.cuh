// Keeps an adapter that has turned to NaN or infinity from harming the other tokens of its tile.
//
// An expand multiplies a rank chunk of B by all of the tile's tokens, with zeros in place of other adapters' tokens.
// That adds exactly nothing to them, unless B is not finite: 0 * NaN is NaN. A B that was copied into the pool was
// checked then, but one in the caller's memory can change at any time. So if the pool has such an adapter, each
// consumer warp checks its own rows of a full stage before it multiplies them. It replaces what is not finite by zeros,
// and sets the accumulators of that adapter's own tokens to NaN. In a backward pass, A takes B's place.
//
// The warp may write there because no producer touches the stage until every consumer warp has released it, and no
// other consumer warp checks or writes these rows.
#pragma once

#include "backends/cuda/gemm/accumulators.cuh"
#include "backends/cuda/gemm/non_finite.cuh"
#include "backends/cuda/gemm/pipeline.cuh"

namespace moiety::cuda {

template <class Shape, DType Type>
class NanGuard {
 public:
  /// `weights` is the warpgroup's part of the stage's first k-tile, and `k_tile_pitch` the bytes to the next.
  __device__ __forceinline__ NanGuard(std::uint8_t* weights, int k_tile_pitch, int warp)
      : chunks_(reinterpret_cast<uint4*>(weights + warp % 4 * kWarpBytes) + lane_index()),
        k_tile_pitch_(k_tile_pitch / 16) {}

  __device__ __forceinline__ bool is_finite(int k_tiles) const {
    std::uint32_t marks = 0;
    for_each_k_tile(k_tiles, [&](int k_tile) {
#pragma unroll
      for (int i = 0; i < kChunksPerLane; ++i) marks = mark_non_finite<Type>(chunk(k_tile, i), marks);
    });
    return !__any_sync(kAllLanes, is_marked(marks));
  }

  /// `rank_chunks` begins with the first rank chunk of the stage.
  __device__ __forceinline__ void quarantine(int k_tiles, const RankChunk* rank_chunks,
                                             Accumulators<Shape>& acc) const {
    unsigned bad_rank_chunks = 0;
#pragma unroll 1
    for (int at = 0; at < k_tiles * kChunksPerLane; ++at) {
      const int k_tile = at / kChunksPerLane;
      const int i = at % kChunksPerLane;
      if (!is_marked(mark_non_finite<Type>(chunk(k_tile, i), 0))) continue;
      chunk(k_tile, i) = {};
      // The swizzle permutes a row's eight 16-byte chunks by the row's number. A rank chunk is two of them.
      const int row = i * 4 + lane_index() / 8;
      // Transposed, a warp's rows are one rank chunk.
      const int rank_chunk = Shape::kTransposed ? warp_index() % 4 : (lane_index() ^ row) % 8 / 2;
      bad_rank_chunks |= 1U << (k_tile * kRankChunksPerKTile + rank_chunk);
    }
#pragma unroll 1
    for (bad_rank_chunks = __reduce_or_sync(kAllLanes, bad_rank_chunks); bad_rank_chunks != 0;
         bad_rank_chunks &= bad_rank_chunks - 1) {
      const RankChunk rank_chunk = rank_chunks[__ffs(bad_rank_chunks) - 1];
      acc.set_to_nan(rank_chunk.low, rank_chunk.high);
    }
    // The zeros were ordinary stores, and wgmma or another lane's ldmatrix will read them.
    arch::fence_async_proxy();
    __syncwarp();
  }

 private:
  static constexpr int kWarpBytes = 16 * kSmemRowBytes;  // of a warp's rows in each m-tile
  static constexpr int kChunksPerMTile = kWarpBytes / 16 / kWarpSize;
  static constexpr int kChunksPerLane = kChunksPerMTile * Shape::kMTiles;
  static_assert(kMaxStageKTiles * kRankChunksPerKTile <= 32, "a bit for each rank chunk of a stage");

  __device__ __forceinline__ uint4& chunk(int k_tile, int i) const {
    return chunks_[k_tile * k_tile_pitch_ + i / kChunksPerMTile * (4 * kWarpBytes / 16) +
                   i % kChunksPerMTile * kWarpSize];
  }

  uint4* const chunks_;
  const int k_tile_pitch_;  // in 16-byte chunks
};

}  // namespace moiety::cuda
