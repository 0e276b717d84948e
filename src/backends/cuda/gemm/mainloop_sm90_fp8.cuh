// The mainloop over FP8 weights and FP8 tokens. The weights are read in place, as plain ones are.
//
// FP8 wgmma keeps only about 14 bits of its sum. So each k-tile is accumulated from zero, and then promoted: added to
// the f32 total with the weights' scale. One warpgroup promotes while the other multiplies.
#pragma once

#include "backends/cuda/arch/wgmma.cuh"
#include "backends/cuda/gemm/mainloop.cuh"

namespace moiety::cuda {

/// Where the scales of one half of a thread's rows begin.
template <class Shape>
__device__ __forceinline__ const float* first_scale(const GemmParams& gemm, const Work& work, int warp, int half) {
  const Fp8ScaleTable& table = gemm.scales[gemm.paired ? half : 0];
  const unsigned feature =
      min(Accumulators<Shape>::feature_of(gemm, work.first_warpgroup, warp, 0, half), gemm.features - 1);
  return table.values + (std::int64_t{work.expert} * table.rows + feature / table.features_per_row) * table.columns;
}

/// Makes two warpgroups take turns at the tensor cores. Left alone they share them evenly, finish together, and leave
/// them idle while both promote. It orders no memory.
///
/// Each warpgroup waits on its own named barrier before it issues a k-tile, and arrives at the other's afterwards.
/// Warpgroup 1 also arrives once at the start, so that 0 goes first, and not after its last k-tile. Both barriers are
/// then left with no arrival pending.
template <class Shape>
class PingPong {
 public:
  __device__ __forceinline__ PingPong(const Work& work, int warp)
      : taken_(Shape::kTileRows > 32 && first_lane(work.warpgroups) == 2), warpgroup_(warp / 4) {
    if (warpgroup_ == 1) pass(false);
  }
  __device__ __forceinline__ void wait() const {
    if (taken_) arch::sync_threads(kFirstBarrier + warpgroup_, kThreads);
  }
  __device__ __forceinline__ void pass(bool last) const {
    if (taken_ && !(last && warpgroup_ == 1)) arch::arrive_at(kFirstBarrier + 1 - warpgroup_, kThreads);
  }

 private:
  static constexpr int kFirstBarrier = 1 + Shape::kWarpgroups;  // after those of RowWriter and NanGuard
  static constexpr int kThreads = 256;
  const bool taken_;
  const int warpgroup_;
};

/// Leaves the base GEMM in `acc`, with the scales of weights and tokens applied.
template <class Shape, int N>
__device__ __forceinline__ void run_fp8_mainloop(const GemmParams& gemm, const Work& work,
                                                 const QuantizedMainloopArgs& args, Pipeline<Shape>& pipeline,
                                                 Accumulators<Shape>& acc) {
  static_assert(Shape::kMTiles == 1, "two m-tiles leave no registers for the partial sums");
  constexpr int kValues = N / 2;
  const float* scales[2];
  int last_column[2];
  float next_scales[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    scales[half] = first_scale<Shape>(gemm, work, args.warp, half);
    last_column[half] = gemm.scales[gemm.paired ? half : 0].columns - 1;
    next_scales[half] = __ldg(scales[half]);
  }
  const float* token_scales = gemm.transformed.scale_of_row + work.first_row;
  const int weight_pitch = first_lane(work.warpgroups) * Shape::kWarpgroupTileBytes;
  const PingPong<Shape> ping_pong(work, args.warp);
  auto& totals = acc.values[0];
  float partial[kValues];
#pragma unroll
  for (int i = 0; i < kValues; ++i) totals[i] = partial[i] = 0;

  pipeline.for_each_stage(
      args.range, [&](int first, int k_tiles) __attribute__((always_inline)) {
        std::uint64_t weights = arch::descriptor(pipeline.weights() + args.warp / 4 * Shape::kWarpgroupTileBytes);
        std::uint64_t tokens = arch::descriptor(pipeline.tokens(0, args.token_pitch));
        pipeline.wait_until_full();
        arch::fence_async_proxy();
        for_each_k_tile(
            k_tiles, [&](int k_tile) __attribute__((always_inline)) {
              ping_pong.wait();
              arch::pin<kValues>(partial);
              arch::wgmma_fence();
#pragma unroll
              for (int mma_k = 0; mma_k < 4; ++mma_k) {
                const int offset = arch::descriptor_offset(0, mma_k);
                arch::Wgmma<N>::run_e4m3(partial, weights + offset, tokens + offset, mma_k > 0);
              }
              arch::wgmma_commit();
              ping_pong.pass(first + k_tile + 1 == args.range.k_tiles);
              weights += weight_pitch / 16;
              tokens -= args.token_pitch / 16;
              const float these[2] = {next_scales[0], next_scales[1]};
#pragma unroll
              for (int half = 0; half < 2; ++half) {
                next_scales[half] = __ldg(scales[half] + min(first + k_tile + 1, last_column[half]));
              }
              // The transform kernel writes the tokens' scales, and may still run when this work begins. The token
              // producers wait for it before they fill a stage, so the scales are complete once the first stage is
              // full. An earlier prefetch could leave stale ones in L1.
              if (first + k_tile == 0 && lane_index() * 16 < args.rows)
                prefetch_to_l1(token_scales + lane_index() * 16);
              arch::wgmma_wait<0>();
              arch::pin<kValues>(partial);
              if (k_tile + 1 == k_tiles && lane_index() == 0) pipeline.empty().arrive();
#pragma unroll
              for (int i = 0; i < kValues; ++i) totals[i] = fmaf(partial[i], these[i / 2 % 2], totals[i]);
            });
      });

#pragma unroll
  for (int i = 0; i < kValues / 2; ++i) {
    const float scale = (token_scales + lane_index() % 4 * 2)[i / 2 * 8 + i % 2];
    totals[i / 2 * 4 + i % 2] *= scale;
    totals[i / 2 * 4 + i % 2 + 2] *= scale;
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
