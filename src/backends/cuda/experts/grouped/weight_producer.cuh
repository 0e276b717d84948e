// The warps that fill the weight side of each stage. Weights depend on no other work, so these never wait for any.
#pragma once

#include "backends/cuda/experts/grouped/queues.cuh"
#include "backends/cuda/gemm/copy_lora.cuh"
#include "backends/cuda/gemm/packed_tile_source.cuh"

namespace moiety::cuda {

template <class Shape>
class WeightLoader {
 public:
  __device__ WeightLoader(const Job& job, Queues& queues, Stages<Shape> stages, int warp)
      : job_(job), queues_(queues), stages_(stages), lanes_(warp), warp_(warp) {}

  /// `copies` makes a function (stages, first slice, slices) for a work, which fills a stage and arrives at it.
  template <class Copies>
  __device__ __forceinline__ void run(const Copies& copies) {
    queues_.for_each_work([&](const Work& work, Cursor<Queues::kWorks> at) {
      const Product& product = work.product(job_);
      if (work.kind == WorkKind::kShrink) {
        fill_base(work, ACopier<Shape>(product, work, lanes_));
      } else {
        if (Shape::kTakesQuantized && !Shape::kFp8Tokens && work.quantized) {
          fill_base(work, copies.of_records(RecordSource<Shape>(product.records, work), work, warp_));
        } else {
          fill_base(work, copies.of_plain_weights(product, work, warp_));
        }
        load_b(work);
      }
      queues_.work_ring.empty[at.index].arrive_as_warp();
    });
  }

 private:
  // Asks for the next ticket shortly before the end of this one.
  template <class Fill>
  __device__ __forceinline__ void fill_base(const Work& work, Fill fill) {
    const int notice_slice = warp_ == 0 && lane_index() == 0 ? work.notice_slice : -1;
    stages_.for_each_step(work.base, [&](int first, int slices) {
      if (first == notice_slice) queues_.wanted.arrive();
      stages_.wait_until_empty();
      fill(stages_, first, slices);
    });
  }

  __device__ __forceinline__ void load_b(const Work& work) {
    queues_.for_each_expand_step(work.expand, strip_at_, [&](const StripSource* strips, int slices) {
      stages_.wait_until_empty();
      for_each_slice(slices, [&](int slice) {
        copy_b_strip<Shape>(strips[slice * kStripsPerSlice + lanes_.chunk / 2], work.product(job_), work, lanes_,
                            stages_.weights() + slice * work.groups * Shape::kGroupSliceBytes);
      });
      stages_.full().arrive_after_copies();
      stages_.advance();
    });
  }

  const Job& job_;
  Queues& queues_;
  Stages<Shape> stages_;
  const CopyLanes<Shape::kWeightWarps> lanes_;
  const int warp_;
  Cursor<Queues::kStripBatches> strip_at_;
};

}  // namespace moiety::cuda
