// A producer's copies of base weights into the stages, by TMA.
#pragma once

#include "backends/cuda/arch/sm90.cuh"
#include "backends/cuda/gemm/copy_transposed.cuh"
#include "backends/cuda/gemm/mainloop_sm90_fp8.cuh"
#include "backends/cuda/gemm/packed_tile_source.cuh"
#include "backends/cuda/params/weight_maps.hpp"

namespace moiety::cuda {

/// Each `of_` method returns a function (pipeline, first k-tile, k-tiles) that starts to fill the present stage. One
/// thread tells the stage's full barrier how many bytes to expect, starts the copies, and only then arrives. So the
/// barrier cannot complete before TMA has written them all.
template <class Shape>
struct CopySm90 {
  const WeightMaps& maps;

  __device__ __forceinline__ void prefetch_maps(const ExpertsParams& params) const {
    const int spread = lane_index() / kPhases / kExpertSets;
    if (spread >= kSpreads || Shape::kTransposed) return;
    const int set = lane_index() / kPhases % kExpertSets;
    const int phase = lane_index() % kPhases;
    const GemmParams& gemm = params.sets[set].gemms[phase];
    if (gemm.cuts[spread].work_ids > 0 && !gemm.is_packed()) arch::prefetch_map(maps.of[spread][set][phase]);
  }

  __device__ __forceinline__ auto of_plain_weights(const GemmParams& gemm, const Work& work, int warp) const {
    const CUtensorMap* map = &maps.of[work.spread][work.set][work.phase];
    const int first_row = work.first_warpgroup * Shape::kWarpgroupRows;
    const int row = gemm.paired ? 0 : first_row;
    const int sixteen = gemm.paired ? first_row / 16 : 0;
    const int k_tile_bytes = work.warpgroups * Shape::kWarpgroupTileBytes;
    const int expert = work.expert;
    const bool fp8 = Shape::kFp8Tokens && work.quantized;
    const int tile_k = fp8 ? kFp8TileK : kTileK;
    if (fp8 && warp == 1) prefetch_scales<Shape>(gemm, work);
    const bool once = work.streams;
    return by_one_thread(warp, [=](const Pipeline<Shape>& pipeline, int first, int k_tiles) {
      arch::expect_bytes(pipeline.full(), k_tiles * k_tile_bytes);
      for_each_k_tile(k_tiles, [&](int k_tile) {
        arch::tma_load(pipeline.weights() + k_tile * k_tile_bytes, *map, pipeline.full(), once,
                       (first + k_tile) * tile_k, row, 0, sixteen, expert);
      });
    });
  }

  __device__ __forceinline__ auto of_transposed_weights(const ExpertsParams& params, const Work& work, int warp) const {
    static_assert(Shape::kMTiles == 2, "a stage holds one k-tile, for all warpgroups");
    constexpr int kMTiles = Shape::kWarpgroups * Shape::kMTiles;
    const int feature = work.first_warpgroup * Shape::kWarpgroupRows;
    const TransposedRows transposed = params.transposed;
    // Without weights it reads out of bounds, which gives zeros.
    const int expert = work.gemm(params).weights.matrices[0] != nullptr ? work.expert - transposed.first_expert : -1;
    const CUtensorMap* matrices = maps.transposed;
    const bool once = work.streams;
    return by_one_thread(warp, [=](const Pipeline<Shape>& pipeline, int k_tile, int /*k_tiles*/) {
      const RowsOfKTile rows(transposed, k_tile);
      arch::expect_bytes(pipeline.full(), kMTiles * kMTileBytes);
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        arch::tma_load(pipeline.weights() + m_tile * kMTileBytes, matrices[rows.matrix], pipeline.full(), once,
                       feature + m_tile * 64, rows.first, expert);
      }
    });
  }

  __device__ __forceinline__ auto of_packed_tiles(const PackedTileSource<Shape>& source, const Work& work,
                                                  int warp) const {
    const bool once = work.streams;
    return by_one_thread(warp, [=](const Pipeline<Shape>& pipeline, int first, int k_tiles) {
      source.for_each_piece(first, k_tiles, [&](int offset, const std::uint8_t* from, int bytes) {
        arch::expect_bytes(pipeline.full(), bytes);
        arch::bulk_load(pipeline.weights() + offset, from, bytes, pipeline.full(), once);
      });
    });
  }

 private:
  template <class Start>
  __device__ __forceinline__ static auto by_one_thread(int warp, Start start) {
    return [=](const Pipeline<Shape>& pipeline, int first, int k_tiles) {
      // Every lane has just waited on the stage's empty barrier, but lane 0 arrives for them all. If it ran ahead, that
      // barrier could complete two rounds before a slow lane looked at it, and the lane would wait for the wrong one.
      __syncwarp();
      if (lane_index() != 0) return;
      if (warp == 0) start(pipeline, first, k_tiles);
      arch::arrive_for_all_lanes(pipeline.full());
    };
  }
};

}  // namespace moiety::cuda
