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
        if (Shape::kReadsRecords && work.reads_records) {
          load_records(work);
        } else {
          load_weights(work);
        }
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

  /// The same, for copies that one thread starts.
  template <class Start>
  __device__ __forceinline__ void for_each_bulk_step(const Work& work, Start start) {
    for_each_step(work, [&](int step, ptx::Barrier& full) {
      // No lane may fall a whole round of the ring behind the one that arrives for it.
      __syncwarp();
      if (lane_index() != 0) return;
      if (leads_) start(step, full);
      ptx::arrive_for_all_lanes(full);
    });
  }

  __device__ __forceinline__ void load_weights(const Work& work) {
    const CUtensorMap& map = maps_.of[work.bank][work.phase];
    const bool paired = work.product(job_).paired;
    const int row = paired ? 0 : work.part * Shape::kWeightRows;
    const int row_group = paired ? work.part * (Shape::kWeightRows / 16) : 0;
    const int expert = work.expert;
    const std::uint64_t policy = ptx::cache_policy(work.streams);
    for_each_bulk_step(work, [&](int step, ptx::Barrier& full) {
      ptx::expect_bytes(full, Shape::kSlices * Shape::kWeightRows * ptx::kRowBytes);
#pragma unroll
      for (int slice = 0; slice < Shape::kSlices; ++slice) {
        ptx::tma_load(stages_.weights(at_, slice), map, full, policy, (step * Shape::kSlices + slice) * kSliceDepth,
                      row, 0, row_group, expert);
      }
    });
  }

  // Blocks past the last read the last again. Their sums are not stored.
  __device__ __forceinline__ void load_records(const Work& work) {
    constexpr int kBlocks = Shape::kWeightRows / kRecordRows;
    const Records& records = work.product(job_).records;
    const int block_bytes = records.slices * records.bytes;
    const int step_bytes = records.slices_per_step * records.bytes;
    const int last_block = records.blocks - 1 - work.part * kBlocks;
    const std::uint8_t* first =
        records.data + (std::int64_t{work.expert} * records.blocks + work.part * kBlocks) * block_bytes;
    const std::uint64_t policy = ptx::cache_policy(work.streams);
    const auto load = [&](int to, int from, int bytes, ptx::Barrier& full) {
      ptx::expect_bytes(full, kBlocks * bytes);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        ptx::bulk_load(stages_.weights(at_, 0) + block * step_bytes + to,
                       first + min(block, last_block) * block_bytes + from, bytes, full, policy);
      }
    };
    const bool two_orders = records.two_orders;
    for_each_bulk_step(work, [&](int step, ptx::Barrier& full) {
      if (!two_orders) return load(0, step * step_bytes, min(step_bytes, block_bytes - step * step_bytes), full);
        // Each record twice. That makes a multiple of four, so no step is short.
#pragma unroll 1
      for (int slice = 0; slice < records.slices_per_step; ++slice) {
        load(slice * records.bytes, (step * records.slices_per_step + slice) / 2 * records.bytes, records.bytes, full);
      }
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
