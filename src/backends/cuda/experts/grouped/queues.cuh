// How the warps of a block hand work to each other: rings in shared memory, with a barrier for each direction.
#pragma once

#include "backends/cuda/gemm/ring.cuh"
#include "backends/cuda/gemm/work.cuh"

namespace moiety::cuda {

/// What the scheduler posts. The strips to expand have a ring of their own, since a tile can have any number.
struct Queues {
  static constexpr int kWorks = 6;
  static constexpr int kRankChunkLists = 3;

  Work works[kWorks];
  RankChunkSource rank_chunks[kRankChunkLists][kWarpSize];
  RingBarriers<kWorks> work_ring;
  RingBarriers<kRankChunkLists> rank_chunk_ring;
  arch::Barrier stored[kWorks];  // the multiplying warps have stored this work's results
  arch::Barrier claim_next;      // time to draw the next ticket: this one has its inputs, and is near its end

  __device__ void init(int producer_warps, int consumer_warps) {
    work_ring.init(1, producer_warps + 1);
    rank_chunk_ring.init(1, producer_warps);
    if (lane_index() < kWorks) stored[lane_index()].init(consumer_warps);
    if (lane_index() == 0) claim_next.init(2);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_work(Visit visit) {
    for (Cursor<kWorks> at;; at.advance()) {
      work_ring.wait_until_full(at);
      if (works[at.index].kind == WorkKind::kNoMore) return;
      visit(works[at.index], at);
    }
  }

  /// For a loading warp: calls step(its strips, its slices) at each step of an expand.
  template <class Visit>
  __device__ __forceinline__ void for_each_expand_stage(KRange range, Cursor<kRankChunkLists>& at, Visit visit) {
    constexpr int kListKTiles = kWarpSize / kRankChunksPerKTile;
    for (int left = range.k_tiles; left > 0; left -= kListKTiles, at.advance()) {
      rank_chunk_ring.wait_until_full(at);
      const int k_tiles = min(left, kListKTiles);
#pragma unroll 1
      for (int first = 0; first < k_tiles; first += range.stage_k_tiles) {
        visit(&rank_chunks[at.index][first * kRankChunksPerKTile], min(k_tiles - first, range.stage_k_tiles));
      }
      rank_chunk_ring.empty[at.index].arrive_as_warp();
    }
  }
};

}  // namespace moiety::cuda
