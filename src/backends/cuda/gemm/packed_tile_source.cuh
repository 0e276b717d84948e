#pragma once

#include "backends/cuda/gemm/pipeline.cuh"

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

}  // namespace moiety::cuda
