#pragma once

#include "backends/cuda/gemm/rank_chunk_source.cuh"
#include "backends/cuda/params/experts_params.hpp"

namespace moiety::cuda {

/// Slices of K, in steps of which the last may be short.
struct Run {
  int slices;
  int step_slices;
};

enum class WorkKind { kShrink, kMultiply, kNoMore };

/// A block of weight rows, or a few strips of A, times rows of one tile.
struct alignas(16) Work {
  WorkKind kind;
  int bank;
  int phase;
  int expert;
  int groups;
  int first_group;  // counts groups' worth of weight rows
  int first_row;
  int rows;
  Run base;
  Run expand;
  int token_pitch;   // bytes from one slice to the next
  int notice_slice;  // the step that begins there asks for the next ticket; -1 if this one goes on
  int strips;        // that it shrinks
  int tile;
  int tile_shrinks;  // how many tickets shrink for this tile and phase
  Spread spread;
  bool same_tile;  // as the work before it, which has waited for the inputs
  bool quantized;
  bool screens_b;  // see BScreen
  bool streams;    // no other ticket reads its weights, so they should leave L2 first
  StripSource shrunk_strips[kMaxStripsPerShrink];

  __device__ const Product& product(const Job& job) const { return job.banks[bank].products[phase]; }
};

}  // namespace moiety::cuda
