// How the warps of a block hand work to each other: rings in shared memory, with a barrier for each direction.
#pragma once

#include "backends/cuda/gemm/ring.cuh"
#include "backends/cuda/gemm/work.cuh"

namespace moiety::cuda {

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
