// How the warps of a block hand work to each other: rings in shared memory, with a barrier for each direction.
#pragma once

#include "backends/cuda/job.hpp"
#include "backends/cuda/pipeline/ptx.cuh"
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

/// A strip with its addresses worked out.
struct alignas(16) StripSource {
  const char* matrices[2];  // B's sixteen columns for each matrix, or null; for a shrink, A's sixteen rows first
  int pitch;                // bytes
  float scale;
  std::int16_t block;  // of Product::shrunk
  std::int16_t ranks;  // 16, or fewer in an adapter's last strip
  std::int16_t low;
  std::int16_t high;
};

inline constexpr int kMaxStripsPerShrink = 8;

enum class WorkKind { kShrink, kMultiply, kNoMore };

/// One ticket: a block of weight rows, or a few strips of A, times rows of one tile.
struct alignas(16) Work {
  WorkKind kind;
  int bank;
  int phase;
  int expert;
  int part;
  int first_row;
  int rows;
  int depth_steps;
  int step_slices;  // in each of those
  int expand_steps;
  int strips;  // that it shrinks, or that it expands
  int tile;
  int tile_shrinks;  // how many tickets shrink for this tile and phase
  bool reads_records;
  bool streams;  // its weights should leave L2 first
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
  ptx::Barrier wanted;          // time to draw the next ticket

  __device__ void init(int loading_warps, int multiplying_warps) {
    work_ring.init(1, loading_warps + 1);
    strip_ring.init(1, loading_warps);
    if (lane_index() < kWorks) stored[lane_index()].init(multiplying_warps);
    if (lane_index() == 0) wanted.init(1);
  }

  template <class Run>
  __device__ __forceinline__ void for_each_work(Run run) {
    for (Cursor<kWorks> at;; at.advance()) {
      work_ring.wait_until_full(at);
      if (works[at.index].kind == WorkKind::kNoMore) return;
      run(works[at.index], at);
    }
  }

  /// For a loading warp: calls run(the step's strips) at each expand step.
  template <int Slices, class Run>
  __device__ __forceinline__ void for_each_expand_step(int steps, Cursor<kStripBatches>& at, Run run) {
    constexpr int kStripsPerStep = Slices * kStripsPerSlice;
    constexpr int kBatchSteps = kWarpSize / kStripsPerStep;
    for (int first = 0; first < steps; first += kBatchSteps, at.advance()) {
      strip_ring.wait_until_full(at);
      const int count = min(steps - first, kBatchSteps);
#pragma unroll 1
      for (int step = 0; step < count; ++step) run(&strips[at.index][step * kStripsPerStep]);
      strip_ring.empty[at.index].arrive_as_warp();
    }
  }
};

}  // namespace moiety::cuda
