// How the scheduler hands work to the other warps of its block. kernel.cuh has the table of these barriers.
#pragma once

#include "backends/cuda/gemm/ring.cuh"
#include "backends/cuda/gemm/work.cuh"

namespace moiety::cuda {

/// The rank chunks to expand have a ring of their own, in lists of 32, since a tile can have any number of them.
struct Queues {
  static constexpr int kWorks = 6;
  static constexpr int kRankChunkLists = 3;

  Work works[kWorks];
  RankChunkSource rank_chunks[kRankChunkLists][kWarpSize];
  RingBarriers<kWorks> work_ring;
  RingBarriers<kRankChunkLists> rank_chunk_ring;
  arch::Barrier stored[kWorks];  // the consumers have stored this work's results, and no longer read its entry
  arch::Barrier claim_next;      // time to claim the next work id: this one has its inputs, and is near its end

  __device__ void init(int producer_warps, int consumer_warps) {
    work_ring.init(1, producer_warps + 1);
    rank_chunk_ring.init(1, producer_warps);
    if (lane_index() < kWorks) stored[lane_index()].init(consumer_warps);
    if (lane_index() == 0) claim_next.init(2);
  }

  /// Waits for each work in turn. `visit` must then arrive at `work_ring.empty`, or for a consumer at `stored`.
  template <class Visit>
  __device__ __forceinline__ void for_each_work(Visit visit) {
    for (Cursor<kWorks> at;; at.advance()) {
      work_ring.wait_until_full(at);
      if (works[at.index].kind == WorkKind::kNoMore) return;
      visit(works[at.index], at);
    }
  }

  /// For a producer warp: calls visit(rank chunks, k-tiles) for each stage of an expand, and releases the lists.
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

/// With FP8 tokens, the scales of each work's rows. The token producers copy them with its first stage, in runs of 16
/// bytes from the aligned place at or before the first.
template <class Shape>
struct TokenScales {
  static constexpr int kRuns = Shape::kFp8Tokens ? Shape::kTileRows / 4 + 1 : 1;

  float4 runs[Queues::kWorks][kRuns];

  __device__ __forceinline__ const float* of(int entry, const Work& work) const {
    return &runs[entry][0].x + work.first_row % 4;
  }
};

}  // namespace moiety::cuda
