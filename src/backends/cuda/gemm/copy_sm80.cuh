// A producer's copies of base weights into the stages, by cp.async.
#pragma once

#include "backends/cuda/gemm/copy_lora.cuh"
#include "backends/cuda/gemm/copy_transposed.cuh"
#include "backends/cuda/gemm/packed_tile_source.cuh"

namespace moiety::cuda {

/// Each method returns a function (pipeline, first k-tile, k-tiles) that starts to fill the present stage. Every thread
/// arrives at the stage's full barrier when its own copies have landed.
template <class Shape>
struct CopySm80 {
  __device__ __forceinline__ auto of_plain_weights(const GemmParams& gemm, const Work& work, int warp) const {
    const CopyLanes<Shape::kWeightWarps> lanes(warp);
    const std::int64_t start = work.expert * gemm.weights.expert_pitch + lanes.chunk * 16;
    const WeightRows& weights = gemm.weights;
    const WeightRowCopier<Shape> copier({weights.matrices[0] + start, weights.matrices[1] + start}, weights.row_pitch,
                                        gemm, work, lanes);
    return [=, k = gemm.k, k_tile_bytes = work.warpgroups * Shape::kWarpgroupTileBytes](const Pipeline<Shape>& pipeline,
                                                                                        int first, int k_tiles) {
      for_each_k_tile(k_tiles, [&](int k_tile) {
        copier.copy((first + k_tile) * kSmemRowBytes, lanes.bytes_of(k - (first + k_tile) * kTileK),
                    pipeline.weights() + k_tile * k_tile_bytes);
      });
      pipeline.full().arrive_after_copies();
    };
  }

  __device__ __forceinline__ auto of_transposed_weights(const ExpertsParams& params, const Work& work, int warp) const {
    const TransposedCopier<Shape> copier(params, work, CopyLanes<Shape::kWeightWarps>(warp));
    return [=, k_tile_bytes = work.warpgroups * Shape::kWarpgroupTileBytes](const Pipeline<Shape>& pipeline, int first,
                                                                            int k_tiles) {
      for_each_k_tile(k_tiles, [&](int k_tile) {
        copier.copy_weights(first + k_tile, pipeline.weights() + k_tile * k_tile_bytes);
      });
      pipeline.full().arrive_after_copies();
    };
  }

  __device__ __forceinline__ auto of_packed_tiles(const PackedTileSource<Shape>& source, const Work& /*work*/,
                                                  int warp) const {
    return [=](const Pipeline<Shape>& pipeline, int first, int k_tiles) {
      source.for_each_piece(first, k_tiles, [&](int offset, const std::uint8_t* from, int bytes) {
#pragma unroll 4
        for (int at = (warp * kWarpSize + lane_index()) * 16; at < bytes; at += Shape::kWeightWarps * kWarpSize * 16) {
          arch::copy16(pipeline.weights() + offset + at, from + at);
        }
      });
      pipeline.full().arrive_after_copies();
    };
  }
};

}  // namespace moiety::cuda
