#pragma once

#include "backends/cuda/gemm/rank_chunk_source.cuh"
#include "backends/cuda/params/experts_params.hpp"

namespace moiety::cuda {

/// Slices of K, in steps of which the last may be short.
struct KRange {
  int k_tiles;
  int stage_k_tiles;
};

enum class WorkKind { kShrink, kGemm, kNoMore };

/// A block of weight rows, or a few strips of A, times rows of one tile.
struct alignas(16) Work {
  WorkKind kind;
  int set;
  int phase;
  int expert;
  int warpgroups;
  int first_warpgroup;  // counts groups' worth of weight rows
  int first_row;
  int rows;
  KRange base;
  KRange expand;
  int token_pitch;   // bytes from one slice to the next
  int claim_k_tile;  // the step that begins there asks for the next ticket; -1 if this one goes on
  int rank_chunks;   // that it shrinks
  int tile;
  int tile_shrinks;  // how many tickets shrink for this tile and phase
  Spread spread;
  bool same_tile;  // as the work before it, which has waited for the inputs
  bool quantized;
  bool guards_nan;  // see NanGuard
  bool streams;     // no other ticket reads its weights, so they should leave L2 first
  RankChunkSource chunks_of_a[kMaxRankChunksPerShrink];

  __device__ const GemmParams& gemm(const ExpertsParams& params) const { return params.sets[set].gemms[phase]; }
};

}  // namespace moiety::cuda
