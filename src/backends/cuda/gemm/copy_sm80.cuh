// Base weights into the stages, by cp.async.
#pragma once

#include "backends/cuda/gemm/copy_lora.cuh"
#include "backends/cuda/gemm/packed_tile_source.cuh"

namespace moiety::cuda {

template <class Shape>
struct ThreadCopies {
  __device__ __forceinline__ auto of_plain_weights(const Product& product, const Work& work, int warp) const {
    const CopyLanes<Shape::kWeightWarps> lanes(warp);
    const std::int64_t start = work.expert * product.weights.expert_pitch + lanes.chunk * 16;
    const WeightRows& weights = product.weights;
    const WeightRowCopier<Shape> copier({weights.matrices[0] + start, weights.matrices[1] + start}, weights.row_pitch,
                                        product, work, lanes);
    return [=, depth = product.depth, slice_bytes = work.groups * Shape::kGroupSliceBytes](const Stages<Shape>& stages,
                                                                                           int first, int slices) {
      for_each_slice(slices, [&](int slice) {
        copier.copy((first + slice) * kSliceRowBytes, lanes.bytes_of(depth - (first + slice) * kSliceDepth),
                    stages.weights() + slice * slice_bytes);
      });
      stages.full().arrive_after_copies();
    };
  }

  __device__ __forceinline__ auto of_records(const RecordSource<Shape>& source, const Work& /*work*/, int warp) const {
    return [=](const Stages<Shape>& stages, int first, int slices) {
      source.for_each_piece(first, slices, [&](int offset, const std::uint8_t* from, int bytes) {
#pragma unroll 4
        for (int at = (warp * kWarpSize + lane_index()) * 16; at < bytes; at += Shape::kWeightWarps * kWarpSize * 16) {
          ptx::copy16(stages.weights() + offset + at, from + at);
        }
      });
      stages.full().arrive_after_copies();
    };
  }
};

}  // namespace moiety::cuda
