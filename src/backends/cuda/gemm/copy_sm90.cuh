// Base weights into the stages, by TMA.
#pragma once

#include "backends/cuda/arch/sm90.cuh"
#include "backends/cuda/gemm/mainloop_sm90_fp8.cuh"
#include "backends/cuda/gemm/packed_tile_source.cuh"
#include "backends/cuda/params/weight_maps.hpp"

namespace moiety::cuda {

template <class Shape>
struct BulkCopies {
  const WeightMaps& maps;

  __device__ __forceinline__ void prefetch_maps(const Job& job) const {
    const int spread = lane_index() / kPhases / kBanks;
    if (spread >= kSpreads) return;
    const int bank = lane_index() / kPhases % kBanks;
    const int phase = lane_index() % kPhases;
    const Product& product = job.banks[bank].products[phase];
    if (product.depth > 0 && !product.has_records()) ptx::prefetch_map(maps.of[spread][bank][phase]);
  }

  __device__ __forceinline__ auto of_plain_weights(const Product& product, const Work& work, int warp) const {
    const CUtensorMap* map = &maps.of[work.spread][work.bank][work.phase];
    const int first_row = work.first_group * Shape::kGroupRows;
    const int row = product.paired ? 0 : first_row;
    const int sixteen = product.paired ? first_row / 16 : 0;
    const int slice_bytes = work.groups * Shape::kGroupSliceBytes;
    const int expert = work.expert;
    const bool fp8 = Shape::kFp8Tokens && work.quantized;
    const int slice_depth = fp8 ? kFp8SliceDepth : kSliceDepth;
    if (fp8 && warp == 1) prefetch_scales<Shape>(product, work);
    const std::uint64_t policy = ptx::cache_policy(work.streams);
    return by_one_thread(warp, [=](const Stages<Shape>& stages, int first, int slices) {
      ptx::expect_bytes(stages.full(), slices * slice_bytes);
      for_each_slice(slices, [&](int slice) {
        ptx::tma_load(stages.weights() + slice * slice_bytes, *map, stages.full(), policy,
                      (first + slice) * slice_depth, row, 0, sixteen, expert);
      });
    });
  }

  __device__ __forceinline__ auto of_records(const RecordSource<Shape>& source, const Work& work, int warp) const {
    const std::uint64_t policy = ptx::cache_policy(work.streams);
    return by_one_thread(warp, [=](const Stages<Shape>& stages, int first, int slices) {
      source.for_each_piece(first, slices, [&](int offset, const std::uint8_t* from, int bytes) {
        ptx::expect_bytes(stages.full(), bytes);
        ptx::bulk_load(stages.weights() + offset, from, bytes, stages.full(), policy);
      });
    });
  }

 private:
  template <class Start>
  __device__ __forceinline__ static auto by_one_thread(int warp, Start start) {
    return [=](const Stages<Shape>& stages, int first, int slices) {
      // No lane may fall a whole round of the ring behind the one that arrives for it.
      __syncwarp();
      if (lane_index() != 0) return;
      if (warp == 0) start(stages, first, slices);
      ptx::arrive_for_all_lanes(stages.full());
    };
  }
};

}  // namespace moiety::cuda
