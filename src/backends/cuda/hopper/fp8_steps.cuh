// The K loop over FP8 weights and FP8 tokens.
//
// FP8 wgmma keeps only about 14 bits of its sum. So each 128 of K is summed apart, and then added to the f32 total with
// the weights' scale. One warpgroup does that while the other multiplies.
#pragma once

#include "backends/cuda/hopper/ptx.cuh"
#include "backends/cuda/hopper/wgmma.cuh"
#include "backends/cuda/pipeline/decoded_steps.cuh"

namespace moiety::cuda {

/// Leaves the base product in `sums`, with the scales of weights and tokens applied.
template <class Shape, DType Type, int N>
__device__ __forceinline__ void run_fp8_steps(const Product& product, const Work& work, const RecordSteps& steps,
                                              Stages<Shape>& stages, Sums<Shape>& sums) {
  static_assert(Shape::kBlocks == 1, "two blocks leave no registers for the partial sums");
  constexpr int kSums = N / 2;
  constexpr int kCodeBytes = code_bytes(Codes::kFp8Products);
  constexpr int kRecordBytes = kCodeBytes + kRecordScaleBytes;
  const Records& records = product.records;
  const float2 matrix_scales = reinterpret_cast<const float2*>(records.matrix_scales)[work.expert];
  const int group_offset = steps.warp / 4 * steps.run.step_slices * 2 * kRecordBytes;
  const float* token_scales = product.operand.scale_of_row + work.first_row;
  auto& totals = sums.values[0];
  float partial[kSums];
#pragma unroll
  for (int i = 0; i < kSums; ++i) totals[i] = partial[i] = 0;

  // Two records make one slice of tokens.
  std::uint32_t fragments[4][4];
  std::uint32_t both_scales;
  const auto load_slice = [&](int slice) __attribute__((always_inline)) {
    if (slice == 0) {
      stages.wait_until_full();
      ptx::fence_async_proxy();
    }
    const std::uint8_t* record = stages.records() + group_offset + slice * 2 * kRecordBytes;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      ptx::load_shared(ptx::shared_address(record) + k / 2 * kRecordBytes +
                           (k % 2 * kRecordThreads + threadIdx.x % kRecordThreads) * 16,
                       fragments[k]);
    }
    both_scales = reinterpret_cast<const std::uint32_t*>(record + kCodeBytes)[threadIdx.x % kRecordThreads / 4];
  };
  load_slice(0);
  // Not sooner: the kernel that writes the scales may run until the first tokens have come.
  if (lane_index() * 16 < steps.rows) prefetch_to_l1(token_scales + lane_index() * 16);

  int slice = 0;
  __builtin_assume(steps.run.slices > 0);
#pragma unroll 1
  for (int left = steps.run.slices; left > 0; --left) {
    const std::uint64_t tokens = ptx::descriptor(stages.tokens(slice, steps.token_pitch));
    ptx::pin<kSums>(partial);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      ptx::Wgmma<N>::run_e4m3(partial, fragments[k], tokens + ptx::descriptor_offset(0, k), k > 0);
    }
    ptx::wgmma_commit();
    const float scales[2] = {load_float(&both_scales, Type, 0), load_float(&both_scales, Type, 1)};
    const bool ends_step = ++slice == steps.run.step_slices || left == 1;
    ptx::wgmma_wait<0>();
    ptx::pin<kSums>(partial);
    if (ends_step) {
      stages.empty().arrive_as_warp();
      stages.advance();
      slice = 0;
    }
    if (left > 1) load_slice(slice);
#pragma unroll
    for (int i = 0; i < kSums; ++i) totals[i] = fmaf(partial[i], scales[i / 2 % 2], totals[i]);
  }

#pragma unroll
  for (int i = 0; i < kSums / 2; ++i) {
    const float scale = (token_scales + lane_index() % 4 * 2)[i / 2 * 8 + i % 2];
    float* first = &totals[i / 2 * 4 + i % 2];
    first[0] = first[0] * matrix_scales.x * scale;
    first[2] = first[2] * matrix_scales.y * scale;
  }
}

}  // namespace moiety::cuda
