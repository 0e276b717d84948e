// The mainloop over FP8 weights and FP8 tokens. The weights are read in place, as plain ones are.
//
// FP8 wgmma keeps only about 14 bits of its sum. So each k-tile is accumulated from zero, and then promoted: added to
// the f32 total with the weights' scale. One warpgroup promotes while the other multiplies.
#pragma once

#include "backends/cuda/arch/sm90.cuh"
#include "backends/cuda/gemm/mainloop.cuh"
#include "backends/cuda/gemm/stage_descriptors.cuh"

namespace moiety::cuda {

/// Where the scales of one half of a thread's rows begin.
template <class Shape>
__device__ __forceinline__ const float* first_scale(const GemmParams& gemm, const Work& work, int warp, int half) {
  const Fp8ScaleTable& table = gemm.scales[gemm.paired ? half : 0];
  const unsigned feature =
      min(Accumulators<Shape>::feature_of(gemm, work.first_warpgroup, warp, 0, half), gemm.features - 1);
  return table.values + (std::int64_t{work.expert} * table.rows + feature / table.features_per_row) * table.columns;
}

/// The weights' scales for a thread's two halves, k-tile by k-tile. A load from global memory queues behind the
/// producers' cp.async even if it hits L1, so the lanes that share a row load one k-tile each. Those are four, which
/// load a turn ahead; or with two m-tiles, whose rows all have the same scales, the whole warp.
template <class Shape>
class WeightScales {
 public:
  __device__ __forceinline__ WeightScales(const GemmParams& gemm, const Work& work, int warp) : gemm_(gemm) {
#pragma unroll
    for (int half = 0; half < 2; ++half) rows_[half] = first_scale<Shape>(gemm, work, warp, half);
    load(0, kLoadsAhead ? next_ : these_);
  }

  /// For each k-tile in turn.
  __device__ __forceinline__ float2 of(int k_tile) {
    const int lane = k_tile & (kLanes - 1);
    // The copy and the load come at different k-tiles, or ptxas would put the load first and wait for it.
    if (kLoadsAhead && lane == 0) these_[0] = next_[0], these_[1] = next_[1];
    if (kLoadsAhead && lane == 1) load(k_tile - 1 + kLanes, next_);
    if (!kLoadsAhead && lane == 0 && k_tile > 0) load(k_tile, these_);
    return {__shfl_sync(kAllLanes, these_[0], lane, kLanes), __shfl_sync(kAllLanes, these_[1], lane, kLanes)};
  }

 private:
  static constexpr bool kLoadsAhead = Shape::kMTiles == 1;
  static constexpr int kLanes = kLoadsAhead ? 4 : kWarpSize;

  __device__ __forceinline__ void load(int first_k_tile, float (&scales)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int columns = gemm_.scales[gemm_.paired ? half : 0].columns;
      scales[half] = __ldg(rows_[half] + min(first_k_tile + lane_index() % kLanes, columns - 1));
    }
  }

  const GemmParams& gemm_;
  const float* rows_[2];
  float these_[2]{};
  float next_[2]{};
};

/// Leaves the base GEMM in `acc`, with the scales of weights and tokens applied. The m-tiles take turns with the
/// partial sums, and must have the same scales. `token_scales` lie in shared memory once the first stage is full.
template <class Shape, int N>
__device__ __forceinline__ void run_fp8_mainloop(const GemmParams& gemm, const Work& work, const float* token_scales,
                                                 const QuantizedMainloopArgs& args, Pipeline<Shape>& pipeline,
                                                 Accumulators<Shape>& acc) {
  constexpr int kValues = N / 2;
  WeightScales<Shape> weight_scales(gemm, work, args.warp);
  const int weight_pitch = first_lane(work.warpgroups) * Shape::kWarpgroupTileBytes;
  float partial[kValues];
#pragma unroll
  for (int i = 0; i < kValues; ++i) acc.values[0][i] = acc.values[Shape::kMTiles - 1][i] = partial[i] = 0;

  const auto start = [&](auto weights, auto tokens) __attribute__((always_inline)) {
    arch::pin<kValues>(partial);
    arch::wgmma_fence();
#pragma unroll
    for (int mma_k = 0; mma_k < 4; ++mma_k) arch::Wgmma<N>::run_e4m3(partial, weights(mma_k), tokens(mma_k), mma_k > 0);
    arch::wgmma_commit();
  };
  const auto finish = [&]() __attribute__((always_inline)) {
    arch::wgmma_wait<0>();
    arch::pin<kValues>(partial);
  };
  const auto promote = [&](int m_tile, float2 scales) __attribute__((always_inline)) {
    auto& totals = acc.values[m_tile];
#pragma unroll
    for (int i = 0; i < kValues; ++i) totals[i] = fmaf(partial[i], i / 2 % 2 == 0 ? scales.x : scales.y, totals[i]);
  };

  // A warpgroup waits for each product, so it does what bookkeeping it can before that wait.
  if constexpr (Shape::kMTiles == 2) {
    StageDescriptors stage(pipeline, args.warp / 4 * Shape::kWarpgroupTileBytes, args.token_pitch);
    const auto tokens = [&](int mma_k) { return stage.tokens(mma_k); };
    pipeline.wait_until_full();
    arch::fence_async_proxy();
    for_each_k_tile(
        args.range.k_tiles, [&](int k_tile) __attribute__((always_inline)) {
          start([&](int mma_k) { return stage.weights(0, mma_k); }, tokens);
          const float2 scales = weight_scales.of(k_tile);
          finish();
          promote(0, scales);
          start([&](int mma_k) { return stage.weights(64, mma_k); }, tokens);
          const std::uint32_t empty = pipeline.empty().address();
          pipeline.advance();
          stage.follow(pipeline);
          if (k_tile + 1 < args.range.k_tiles) {
            pipeline.wait_until_full();
            arch::fence_async_proxy();
          }
          finish();
          arch::arrive_if(empty, lane_index() == 0);
          promote(1, scales);
        });
  } else {
    pipeline.for_each_stage(
        args.range, [&](int first, int k_tiles) __attribute__((always_inline)) {
          std::uint64_t weights = arch::descriptor(pipeline.weights() + args.warp / 4 * Shape::kWarpgroupTileBytes);
          std::uint64_t tokens = arch::descriptor(pipeline.tokens(0, args.token_pitch));
          pipeline.wait_until_full();
          arch::fence_async_proxy();
          for_each_k_tile(
              k_tiles, [&](int k_tile) __attribute__((always_inline)) {
                start([&](int mma_k) { return weights + arch::descriptor_offset(0, mma_k); },
                      [&](int mma_k) { return tokens + arch::descriptor_offset(0, mma_k); });
                const float2 scales = weight_scales.of(first + k_tile);
                weights += weight_pitch / 16;
                tokens -= args.token_pitch / 16;
                finish();
                if (k_tile + 1 == k_tiles && lane_index() == 0) pipeline.empty().arrive();
                promote(0, scales);
              });
        });
  }

#pragma unroll
  for (int i = 0; i < kValues / 2; ++i) {
    const float scale = (token_scales + lane_index() % 4 * 2)[i / 2 * 8 + i % 2];
#pragma unroll
    for (auto& totals : acc.values) {
      totals[i / 2 * 4 + i % 2] *= scale;
      totals[i / 2 * 4 + i % 2 + 2] *= scale;
    }
  }
}

/// Called as a work's first weights are requested, so that its scales arrive with them.
template <class Shape>
__device__ __forceinline__ void prefetch_scales(const GemmParams& gemm, const Work& work) {
  constexpr int kSectorValues = 8;
  const int half = lane_index() % 2;
  const int columns = gemm.scales[gemm.paired ? half : 0].columns;
  const float* first = first_scale<Shape>(gemm, work, 0, half);
  for (int at = lane_index() / 2 * kSectorValues; at < columns; at += kWarpSize / 2 * kSectorValues) {
    prefetch_to_l1(first + at);
  }
}

}  // namespace moiety::cuda
