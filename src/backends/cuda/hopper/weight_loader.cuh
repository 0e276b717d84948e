// The warps that fill the weight side of each stage. Weights depend on no other work, so these never wait for any.
#pragma once

#include "backends/cuda/hopper/kernels.hpp"
#include "backends/cuda/hopper/ptx.cuh"
#include "backends/cuda/pipeline/factor_copies.cuh"

namespace moiety::cuda {

template <class Shape>
class WeightLoader {
 public:
  __device__ WeightLoader(const Job& job, const WeightMaps& maps, Queues& queues, Stages<Shape>& stages,
                          RingBarriers<Shape::kStages>& ring, int warp)
      : job_(job), maps_(maps), queues_(queues), stages_(stages), ring_(ring), lanes_(warp), leads_(warp == 0) {}

  __device__ __forceinline__ void run() {
    queues_.for_each_work([&](const Work& work, Cursor<Queues::kWorks> at) {
      if (work.kind == WorkKind::kShrink) {
        load_a(work);
      } else {
        load_weights(work);
        load_b(work);
      }
      queues_.work_ring.empty[at.index].arrive_as_warp();
    });
  }

 private:
  // About the time that the scheduler needs to have the next work ready.
  static constexpr int kStepsOfNotice = Shape::kSlices > 1 ? 1 : 3;

  /// Runs `fill` on the stage of each step of K, and asks for the next ticket shortly before the work's end.
  template <class Fill>
  __device__ __forceinline__ void for_each_step(const Work& work, Fill fill) {
    const int steps = work.depth_steps;
    const int notice_step = min(max(steps + work.expand_steps - kStepsOfNotice, 0), steps - 1);
    for (int step = 0; step < steps; ++step, at_.advance()) {
      if (step == notice_step && leads_ && lane_index() == 0) queues_.wanted.arrive();
      ring_.wait_until_empty(at_);
      fill(step, ring_.full[at_.index]);
    }
  }

  __device__ __forceinline__ void load_weights(const Work& work) {
    const CUtensorMap& map = maps_.of[work.bank][work.phase];
    const bool paired = work.product(job_).paired;
    const int row = paired ? 0 : work.part * Shape::kWeightRows;
    const int row_group = paired ? work.part * (Shape::kWeightRows / 16) : 0;
    const int expert = work.expert;
    const std::uint64_t policy = ptx::cache_policy(work.streams);
    for_each_step(work, [&](int step, ptx::Barrier& full) {
      // No lane may fall a whole round of the ring behind the one that arrives for it.
      __syncwarp();
      if (lane_index() != 0) return;
      if (leads_) {
        ptx::expect_bytes(full, Shape::kSlices * Shape::kWeightRows * ptx::kRowBytes);
#pragma unroll
        for (int slice = 0; slice < Shape::kSlices; ++slice) {
          ptx::tma_load(stages_.weights(at_, slice), map, full, policy, (step * Shape::kSlices + slice) * kSliceDepth,
                        row, 0, row_group, expert);
        }
      }
      ptx::arrive_for_all_lanes(full);
    });
  }

  __device__ __forceinline__ void load_a(const Work& work) {
    const int depth = work.product(job_).depth;
    ACopier<Shape, decltype(lanes_)> copier(work, lanes_);
    for_each_step(work, [&](int step, ptx::Barrier& full) {
      copier.copy(depth - step * Shape::kSlices * kSliceDepth, stages_.weights(at_, 0));
      full.arrive_after_copies();
    });
  }

  __device__ __forceinline__ void load_b(const Work& work) {
    queues_.for_each_expand_step<Shape::kSlices>(work.expand_steps, strip_at_, [&](const StripSource* strips) {
      ring_.wait_until_empty(at_);
#pragma unroll
      for (int slice = 0; slice < Shape::kSlices; ++slice) {
        copy_b_strip<Shape>(strips[slice * kStripsPerSlice + lanes_.chunk / 2], work.product(job_), work.part, lanes_,
                            stages_.weights(at_, slice));
      }
      ring_.full[at_.index].arrive_after_copies();
      at_.advance();
    });
  }

  const Job& job_;
  const WeightMaps& maps_;
  Queues& queues_;
  Stages<Shape>& stages_;
  RingBarriers<Shape::kStages>& ring_;
  const CopyLanes<Shape::kWeightWarps> lanes_;
  const bool leads_;
  typename Stages<Shape>::At at_;
  Cursor<Queues::kStripBatches> strip_at_;
};

}  // namespace moiety::cuda
