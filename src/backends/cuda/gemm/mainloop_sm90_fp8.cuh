// The K loop over FP8 weights and FP8 tokens. The weights are read in place, as plain ones are.
//
// FP8 wgmma keeps only about 14 bits of its sum. So each slice of K is summed apart, and then added to the f32 total
// with the weights' scale. One warpgroup does that while the other multiplies.
#pragma once

#include "backends/cuda/arch/wgmma.cuh"
#include "backends/cuda/gemm/mainloop.cuh"

namespace moiety::cuda {

/// Where the scales of one half of a thread's rows begin.
template <class Shape>
__device__ __forceinline__ const float* first_scale(const Product& product, const Work& work, int warp, int half) {
  const SliceScales& table = product.scales[product.paired ? half : 0];
  const unsigned feature = min(Sums<Shape>::feature_of(product, work.first_group, warp, 0, half), product.features - 1);
  return table.values + (std::int64_t{work.expert} * table.blocks + feature / table.block_rows) * table.columns;
}

/// Left alone, two groups share the tensor cores evenly, finish together, and leave them idle while both add.
template <class Shape>
class Turns {
 public:
  __device__ __forceinline__ Turns(const Work& work, int warp)
      : taken_(Shape::kTileRows > 32 && first_lane(work.groups) == 2), group_(warp / 4) {
    if (group_ == 1) pass(false);
  }
  __device__ __forceinline__ void wait() const {
    if (taken_) ptx::sync_threads(kFirstBarrier + group_, kThreads);
  }
  __device__ __forceinline__ void pass(bool last) const {
    if (taken_ && !(last && group_ == 1)) ptx::arrive_at(kFirstBarrier + 1 - group_, kThreads);
  }

 private:
  static constexpr int kFirstBarrier = 1 + Shape::kGroups;  // after those of RowWriter
  static constexpr int kThreads = 256;
  const bool taken_;
  const int group_;
};

/// Leaves the base product in `sums`, with the scales of weights and tokens applied.
template <class Shape, int N>
__device__ __forceinline__ void run_fp8_steps(const Product& product, const Work& work, const QuantizedSteps& steps,
                                              Stages<Shape>& stages, Sums<Shape>& sums) {
  static_assert(Shape::kBlocks == 1, "two blocks leave no registers for the partial sums");
  constexpr int kSums = N / 2;
  const float* scales[2];
  int last_column[2];
  float next_scales[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    scales[half] = first_scale<Shape>(product, work, steps.warp, half);
    last_column[half] = product.scales[product.paired ? half : 0].columns - 1;
    next_scales[half] = __ldg(scales[half]);
  }
  const float* token_scales = product.operand.scale_of_row + work.first_row;
  const int weight_pitch = first_lane(work.groups) * Shape::kGroupSliceBytes;
  const Turns<Shape> turns(work, steps.warp);
  auto& totals = sums.values[0];
  float partial[kSums];
#pragma unroll
  for (int i = 0; i < kSums; ++i) totals[i] = partial[i] = 0;

  stages.for_each_step(
      steps.run, [&](int first, int slices) __attribute__((always_inline)) {
        std::uint64_t weights = ptx::descriptor(stages.weights() + steps.warp / 4 * Shape::kGroupSliceBytes);
        std::uint64_t tokens = ptx::descriptor(stages.tokens(0, steps.token_pitch));
        stages.wait_until_full();
        ptx::fence_async_proxy();
        for_each_slice(
            slices, [&](int slice) __attribute__((always_inline)) {
              turns.wait();
              ptx::pin<kSums>(partial);
              ptx::wgmma_fence();
#pragma unroll
              for (int k = 0; k < 4; ++k) {
                const int offset = ptx::descriptor_offset(0, k);
                ptx::Wgmma<N>::run_e4m3(partial, weights + offset, tokens + offset, k > 0);
              }
              ptx::wgmma_commit();
              turns.pass(first + slice + 1 == steps.run.slices);
              weights += weight_pitch / 16;
              tokens -= steps.token_pitch / 16;
              const float these[2] = {next_scales[0], next_scales[1]};
#pragma unroll
              for (int half = 0; half < 2; ++half) {
                next_scales[half] = __ldg(scales[half] + min(first + slice + 1, last_column[half]));
              }
              // Not sooner: the kernel that writes these may run until the first tokens have come.
              if (first + slice == 0 && lane_index() * 16 < steps.rows)
                prefetch_to_l1(token_scales + lane_index() * 16);
              ptx::wgmma_wait<0>();
              ptx::pin<kSums>(partial);
              if (slice + 1 == slices && lane_index() == 0) stages.empty().arrive();
#pragma unroll
              for (int i = 0; i < kSums; ++i) totals[i] = fmaf(partial[i], these[i / 2 % 2], totals[i]);
            });
      });

#pragma unroll
  for (int i = 0; i < kSums / 2; ++i) {
    const float scale = (token_scales + lane_index() % 4 * 2)[i / 2 * 8 + i % 2];
    totals[i / 2 * 4 + i % 2] *= scale;
    totals[i / 2 * 4 + i % 2 + 2] *= scale;
  }
}

/// Memory has the time to bring a work's scales while its first weights come.
template <class Shape>
__device__ __forceinline__ void prefetch_scales(const Product& product, const Work& work) {
  constexpr int kSectorValues = 8;
  const int half = lane_index() % 2;
  const int columns = product.scales[product.paired ? half : 0].columns;
  const float* first = first_scale<Shape>(product, work, 0, half);
  for (int at = lane_index() / 2 * kSectorValues; at < columns; at += kWarpSize / 2 * kSectorValues) {
    prefetch_to_l1(first + at);
  }
}

}  // namespace moiety::cuda
