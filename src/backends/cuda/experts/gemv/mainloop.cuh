// The mainloops of 64 weight rows times one vector. Each returns a thread's two halves (see SixteenTokens), which are
// valid in every fourth lane.
#pragma once

#include "backends/cuda/arch/mma.cuh"
#include "backends/cuda/experts/gemv/launches.hpp"
#include "backends/cuda/gemm/dequantize.cuh"
#include "backends/cuda/gemm/mainloop_sm90_fp8.cuh"

namespace moiety::cuda {

/// A team's sizes, in the form that the code in gemm/ takes.
struct GemvShape {
  static constexpr int kTileRows = 8;
  static constexpr int kMTiles = 1;
  static constexpr int kWarpgroupRows = kGemvPartRows;
  static constexpr int kWarpgroupTileBytes = kWarpgroupRows * kSmemRowBytes;
  static constexpr int kWeightWarps = 1;
  static constexpr bool kFp8Tokens = true;
  static constexpr bool kTransposed = false;
};

using GemvPipeline = Pipeline<GemvShape>;

/// `weight_pitch` is from one k-tile to the next.
template <DType Type>
__device__ __forceinline__ float2 multiply_plain(KRange range, int weight_pitch, std::uint32_t vector,
                                                 GemvPipeline& pipeline) {
  float sums[4] = {};
  std::uint64_t token = arch::row_descriptor(vector);
  pipeline.consume(
      range, [&](int k_tiles) __attribute__((always_inline)) {
        std::uint64_t weights = arch::descriptor(pipeline.weights());
        arch::fence_async_proxy();
        arch::pin<4>(sums);
        for_each_k_tile(
            k_tiles, [&](int /*k_tile*/) __attribute__((always_inline)) {
              arch::wgmma_fence();
#pragma unroll
              for (int mma_k = 0; mma_k < 4; ++mma_k) {
                const int offset = arch::descriptor_offset(0, mma_k);
                arch::Wgmma<8>::run<Type>(sums, weights + offset, token + offset, true);
              }
              arch::wgmma_commit();
              weights += weight_pitch / 16;
              token += kSmemRowBytes / 16;
            });
        arch::wgmma_wait<0>();
        arch::pin<4>(sums);
      });
  return {sums[0], sums[2]};
}

/// Without the token's scale. See run_fp8_mainloop.
__device__ __forceinline__ float2 multiply_fp8(const GemmParams& gemm, const Work& work, std::uint32_t vector,
                                               GemvPipeline& pipeline) {
  WeightScales<GemvShape> weight_scales(gemm, work, warp_index() % 4);
  float totals[2] = {};
  float partial[4] = {};
  int k_tile = 0;
  pipeline.consume(
      work.base, [&](int k_tiles) __attribute__((always_inline)) {
        for_each_k_tile(
            k_tiles, [&](int in_stage) __attribute__((always_inline)) {
              const std::uint64_t weights =
                  arch::descriptor(pipeline.weights() + in_stage * GemvShape::kWarpgroupTileBytes);
              const std::uint64_t token = arch::row_descriptor(vector + k_tile * kSmemRowBytes);
              arch::pin<4>(partial);
              arch::wgmma_fence();
#pragma unroll
              for (int mma_k = 0; mma_k < 4; ++mma_k) {
                const int offset = arch::descriptor_offset(0, mma_k);
                arch::Wgmma<8>::run_e4m3(partial, weights + offset, token + offset, mma_k > 0);
              }
              arch::wgmma_commit();
              const float2 scales = weight_scales.of(k_tile);
              arch::wgmma_wait<0>();
              arch::pin<4>(partial);
              totals[0] = fmaf(partial[0], scales.x, totals[0]);
              totals[1] = fmaf(partial[2], scales.y, totals[1]);
              ++k_tile;
            });
      });
  return {totals[0], totals[1]};
}

/// Without the matrix scales. Every column of the MMA takes the vector.
template <DType Type, Codes Kind>
__device__ __forceinline__ float2 multiply_packed(const PackedTiles& packed, KRange range, std::uint32_t vector,
                                                  GemvPipeline& pipeline) {
  const Dequantizer<Type, Kind> dequantizer(packed, warp_index() % 4);
  const int packed_bytes = dequantizer.packed_bytes(packed);
  const std::uint32_t rows_kept[2] = {packed.two_orders ? 0x0000FFFF : ~0U, packed.two_orders ? 0xFFFF0000 : ~0U};
  std::uint32_t token = vector + lane_index() / 8 * 16;
  float sums[4] = {};
  pipeline.consume(
      range, [&](int k_tiles) __attribute__((always_inline)) {
        const std::uint8_t* packed_tile = pipeline.data();
        // No other warp may be there to hide this one's latency. Unrolled, it dequantises one k-tile while the tensor
        // cores multiply another.
        const auto multiply_fragments = [&](auto count) __attribute__((always_inline)) {
#pragma unroll
          for (int i = 0; i < count.value; ++i, packed_tile += packed_bytes, token += kSmemRowBytes) {
            WeightFragments fragments;
            dequantizer.dequantize(packed_tile, rows_kept[i % 2], fragments);
#pragma unroll
            for (int mma_k = 0; mma_k < 4; mma_k += 2) {
              const uint4 b = arch::load_matrices(token + mma_k * 32);
              arch::mma<Type>(sums, arch::as_operand(fragments[mma_k]), {b.x, b.y});
              arch::mma<Type>(sums, arch::as_operand(fragments[mma_k + 1]), {b.z, b.w});
            }
          }
        };
#pragma unroll 1
        for (; k_tiles >= 4; k_tiles -= 4) multiply_fragments(std::integral_constant<int, 4>());
        if (k_tiles > 0) multiply_fragments(std::integral_constant<int, 2>());
      });
  return {sums[0], sums[2]};
}

}  // namespace moiety::cuda
