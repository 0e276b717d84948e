// How the warps of a block hand work to each other: rings in shared memory, with a barrier for each direction.
#pragma once

#include "backends/cuda/job.hpp"
#include "backends/cuda/pipeline/ptx.cuh"
#include "backends/cuda/pipeline/strip_source.cuh"
#include "backends/cuda/runtime/warp.cuh"

namespace moiety::cuda {

/// A warp's place in a ring.
template <int Size>
struct Cursor {
  int index = 0;
  int parity = 0;

  __device__ __forceinline__ void advance() {
    if (++index == Size) {
      index = 0;
      parity ^= 1;
    }
  }
};

template <int Size>
struct RingBarriers {
  ptx::Barrier full[Size];
  ptx::Barrier empty[Size];

  __device__ void init(int writers, int readers) {
    for (int i = lane_index(); i < Size; i += kWarpSize) {
      full[i].init(writers);
      empty[i].init(readers);
    }
  }
  __device__ __forceinline__ void wait_until_full(Cursor<Size> at) { full[at.index].wait(at.parity); }
  __device__ __forceinline__ void wait_until_empty(Cursor<Size> at) { empty[at.index].wait(at.parity ^ 1); }
};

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

/// What the scheduler posts. The strips to expand have a ring of their own, since a tile can have any number.
struct Queues {
  static constexpr int kWorks = 6;
  static constexpr int kStripBatches = 3;

  Work works[kWorks];
  StripSource strips[kStripBatches][kWarpSize];
  RingBarriers<kWorks> work_ring;
  RingBarriers<kStripBatches> strip_ring;
  ptx::Barrier stored[kWorks];  // the multiplying warps have stored this work's results
  ptx::Barrier wanted;          // time to draw the next ticket: this one has its inputs, and is near its end

  __device__ void init(int loading_warps, int multiplying_warps) {
    work_ring.init(1, loading_warps + 1);
    strip_ring.init(1, loading_warps);
    if (lane_index() < kWorks) stored[lane_index()].init(multiplying_warps);
    if (lane_index() == 0) wanted.init(2);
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
  template <class Step>
  __device__ __forceinline__ void for_each_expand_step(Run run, Cursor<kStripBatches>& at, Step step) {
    constexpr int kBatchSlices = kWarpSize / kStripsPerSlice;
    for (int left = run.slices; left > 0; left -= kBatchSlices, at.advance()) {
      strip_ring.wait_until_full(at);
      const int slices = min(left, kBatchSlices);
#pragma unroll 1
      for (int first = 0; first < slices; first += run.step_slices) {
        step(&strips[at.index][first * kStripsPerSlice], min(slices - first, run.step_slices));
      }
      strip_ring.empty[at.index].arrive_as_warp();
    }
  }
};

}  // namespace moiety::cuda
