// The K loops of 64 weight rows times one vector. Each returns a thread's two halves (see SixteenTokens), which are
// valid in every fourth lane.
#pragma once

#include "backends/cuda/arch/mma.cuh"
#include "backends/cuda/experts/gemv/launches.hpp"
#include "backends/cuda/gemm/dequantize.cuh"
#include "backends/cuda/gemm/mainloop_sm90_fp8.cuh"

namespace moiety::cuda {

/// What the experts kernel's loaders need to know of a block.
struct LoneShape {
  static constexpr int kTileRows = 8;
  static constexpr int kBlocks = 1;
  static constexpr int kGroupRows = kLonePartRows;
  static constexpr int kGroupSliceBytes = kGroupRows * kSliceRowBytes;
  static constexpr int kWeightWarps = 1;
  static constexpr bool kFp8Tokens = true;
};

using LoneStages = Stages<LoneShape>;

/// `weight_pitch` is from one slice to the next.
template <DType Type>
__device__ __forceinline__ float2 multiply_plain(Run run, int weight_pitch, std::uint32_t vector, LoneStages& stages) {
  float sums[4] = {};
  std::uint64_t token = ptx::row_descriptor(vector);
  stages.consume(
      run, [&](int slices) __attribute__((always_inline)) {
        std::uint64_t weights = ptx::descriptor(stages.weights());
        ptx::fence_async_proxy();
        ptx::pin<4>(sums);
        for_each_slice(
            slices, [&](int /*slice*/) __attribute__((always_inline)) {
              ptx::wgmma_fence();
#pragma unroll
              for (int k = 0; k < 4; ++k) {
                const int offset = ptx::descriptor_offset(0, k);
                ptx::Wgmma<8>::run<Type>(sums, weights + offset, token + offset, true);
              }
              ptx::wgmma_commit();
              weights += weight_pitch / 16;
              token += kSliceRowBytes / 16;
            });
        ptx::wgmma_wait<0>();
        ptx::pin<4>(sums);
      });
  return {sums[0], sums[2]};
}

/// Without the token's scale. See run_fp8_steps.
__device__ __forceinline__ float2 multiply_fp8(const Product& product, const Work& work, std::uint32_t vector,
                                               LoneStages& stages) {
  const float* scales[2];
  int last_column[2];
  float lane_scales[2];  // of the lane's slice, among the next four
  const auto load_scales = [&](int first_slice) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      lane_scales[half] = __ldg(scales[half] + min(first_slice + lane_index() % 4, last_column[half]));
    }
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    scales[half] = first_scale<LoneShape>(product, work, warp_index() % 4, half);
    last_column[half] = product.scales[product.paired ? half : 0].columns - 1;
  }
  load_scales(0);
  float totals[2] = {};
  float these[2];
  float partial[4] = {};
  int slice = 0;
  stages.consume(
      work.base, [&](int slices) __attribute__((always_inline)) {
        for_each_slice(
            slices, [&](int in_stage) __attribute__((always_inline)) {
              const std::uint64_t weights = ptx::descriptor(stages.weights() + in_stage * LoneShape::kGroupSliceBytes);
              const std::uint64_t token = ptx::row_descriptor(vector + slice * kSliceRowBytes);
              ptx::pin<4>(partial);
              ptx::wgmma_fence();
#pragma unroll
              for (int k = 0; k < 4; ++k) {
                const int offset = ptx::descriptor_offset(0, k);
                ptx::Wgmma<8>::run_e4m3(partial, weights + offset, token + offset, k > 0);
              }
              ptx::wgmma_commit();
              if (slice % 4 == 0) {
                these[0] = lane_scales[0], these[1] = lane_scales[1];
                load_scales(slice + 4);
              }
              const float first = __shfl_sync(kAllLanes, these[0], slice % 4, 4);
              const float second = __shfl_sync(kAllLanes, these[1], slice % 4, 4);
              ptx::wgmma_wait<0>();
              ptx::pin<4>(partial);
              totals[0] = fmaf(partial[0], first, totals[0]);
              totals[1] = fmaf(partial[2], second, totals[1]);
              ++slice;
            });
      });
  return {totals[0], totals[1]};
}

/// Without the matrix scales. Every column of the multiply takes the vector.
template <DType Type, Codes Kind>
__device__ __forceinline__ float2 multiply_records(const Records& records, Run run, std::uint32_t vector,
                                                   LoneStages& stages) {
  const Decoder<Type, Kind> decoder(records, warp_index() % 4);
  const int record_bytes = decoder.record_bytes(records);
  const std::uint32_t rows_kept[2] = {records.two_orders ? 0x0000FFFF : ~0U, records.two_orders ? 0xFFFF0000 : ~0U};
  std::uint32_t token = vector + lane_index() / 8 * 16;
  float sums[4] = {};
  stages.consume(
      run, [&](int slices) __attribute__((always_inline)) {
        const std::uint8_t* record = stages.records();
        // A warp may have its scheduler to itself. In a long batch one slice is decoded while another is multiplied.
        const auto multiply_batch = [&](auto count) __attribute__((always_inline)) {
#pragma unroll
          for (int i = 0; i < count.value; ++i, record += record_bytes, token += kSliceRowBytes) {
            SliceFragments fragments;
            decoder.decode(record, rows_kept[i % 2], fragments);
#pragma unroll
            for (int k = 0; k < 4; k += 2) {
              const uint4 b = ptx::load_matrices(token + k * 32);
              ptx::mma<Type>(sums, ptx::as_operand(fragments[k]), {b.x, b.y});
              ptx::mma<Type>(sums, ptx::as_operand(fragments[k + 1]), {b.z, b.w});
            }
          }
        };
#pragma unroll 1
        for (; slices >= 4; slices -= 4) multiply_batch(std::integral_constant<int, 4>());
        if (slices > 0) multiply_batch(std::integral_constant<int, 2>());
      });
  return {sums[0], sums[2]};
}

}  // namespace moiety::cuda
