#pragma once

#include "backends/cuda/gemm/rank_chunk_source.cuh"
#include "backends/cuda/params/experts_params.hpp"

namespace moiety::cuda {

/// A length of K, and how much of it goes in each stage. The last stage may hold less.
struct KRange {
  int k_tiles;
  int stage_k_tiles;
};

enum class WorkKind { kShrink, kGemm, kNoMore };

/// What a block's producers and consumers do at one time: one tile's tokens times one part of the weights (kGemm), or
/// times a few rank chunks of A (kShrink).
struct alignas(16) Work {
  WorkKind kind;
  int set;
  int phase;
  int expert;
  int warpgroups;
  int first_warpgroup;  // its first weight row is this times Shape::kWarpgroupRows
  int first_row;
  int rows;
  KRange base;
  KRange expand;
  int token_pitch;   // bytes from one k-tile of tokens to the next
  int claim_k_tile;  // the next work id is claimed at the stage that begins here; -1 if this id has more parts
  int rank_chunks;   // how many it shrinks
  int tile;
  int tile_shrinks;  // how many shrinks the tile has in this phase
  Spread spread;
  bool same_tile;  // the previous work was a part of the same work id, and has waited for the inputs
  bool quantized;
  bool guards_nan;  // see NanGuard
  bool streams;     // no other tile reads these weights, so they should leave L2 first
  RankChunkSource chunks_to_shrink[kMaxRankChunksPerShrink];

  __device__ const GemmParams& gemm(const ExpertsParams& params) const { return params.sets[set].gemms[phase]; }
};

/// The room that a shrink's rank chunks take in each k-tile. Transposed ones fill whole m-tiles.
template <class Shape>
__device__ __forceinline__ int shrink_k_tile_bytes(int rank_chunks) {
  return (Shape::kTransposed ? round_up(rank_chunks, kRankChunksPerKTile) : rank_chunks) * kChunkTileBytes;
}

}  // namespace moiety::cuda
