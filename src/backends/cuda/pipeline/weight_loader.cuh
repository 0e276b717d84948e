// The warps that fill the weight side of each stage. Weights depend on no other work, so these never wait for any.
#pragma once

#include "backends/cuda/pipeline/factor_copies.cuh"

namespace moiety::cuda {

/// Where the records of a work lie. Blocks past the last read the last again: their sums are not stored.
template <class Shape>
class RecordSource {
 public:
  __device__ __forceinline__ RecordSource(const Records& records, const Work& work)
      : blocks_(work.groups * Shape::kBlocks),
        record_bytes_(records.bytes),
        block_bytes_(records.slices * records.bytes),
        step_bytes_(work.base.step_slices * records.bytes),
        last_block_(records.blocks - 1 - work.first_group * Shape::kBlocks),
        two_orders_(records.two_orders),
        first_(records.data +
               (std::int64_t{work.expert} * records.blocks + work.first_group * Shape::kBlocks) * block_bytes_) {}

  /// Calls copy(offset in the stage, source, bytes) for each contiguous piece of a step.
  template <class Copy>
  __device__ __forceinline__ void for_each_piece(int first_slice, int slices, Copy copy) const {
    const auto for_each_block = [&](int to, int from, int bytes) {
#pragma unroll 1
      for (int block = 0; block < blocks_; ++block) {
        copy(block * step_bytes_ + to, first_ + min(block, last_block_) * block_bytes_ + from, bytes);
      }
    };
    if (!two_orders_) return for_each_block(0, first_slice * record_bytes_, slices * record_bytes_);
    for_each_slice(slices, [&](int slice) {
      for_each_block(slice * record_bytes_, (first_slice + slice) / 2 * record_bytes_, record_bytes_);
    });
  }

 private:
  const int blocks_;
  const int record_bytes_;
  const int block_bytes_;
  const int step_bytes_;
  const int last_block_;
  const bool two_orders_;
  const std::uint8_t* const first_;
};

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
