// The mainloops on wgmma.
//
// Producers write tokens and factors with cp.async, and wgmma reads them through the async proxy. So each wait on a
// stage's full barrier is followed by a proxy fence. wgmma goes on reading the stage after it is issued, so a warp
// releases the stage only after the wgmma_wait that covers it.
#pragma once

#include "backends/cuda/arch/wgmma.cuh"
#include "backends/cuda/gemm/dequantize.cuh"
#include "backends/cuda/gemm/mainloop.cuh"
#include "backends/cuda/gemm/mainloop_sm90_fp8.cuh"

namespace moiety::cuda {

template <class Shape, DType Type>
class MainloopSm90 {
 public:
  // How many warps issue one MMA.
  static constexpr int kWarpsTogether = 4;

  template <int MTiles>
  __device__ __forceinline__ static void run_16bit(const MainloopArgs& args, Pipeline<Shape>& pipeline,
                                                   Accumulators<Shape>& acc) {
    with_width<Shape::kTileRows, Shape::kWidthStep>(
        args.rows, [&](auto width) __attribute__((always_inline)) {
          if constexpr (MTiles == 2) {
            run_two_m_tiles<width.value>(args, pipeline, acc);
          } else {
            run_one_m_tile<width.value>(args, pipeline, acc);
          }
        });
  }

  __device__ __forceinline__ static void run_fp8(const GemmParams& gemm, const Work& work, const float* token_scales,
                                                 const QuantizedMainloopArgs& args, Pipeline<Shape>& pipeline,
                                                 Accumulators<Shape>& acc) {
    with_width<Shape::kTileRows, kCoarseWidthStep>(
        args.rows, [&](auto width) __attribute__((always_inline)) {
          run_fp8_mainloop<Shape, width.value>(gemm, work, token_scales, args, pipeline, acc);
        });
  }

  __device__ __forceinline__ static void begin_stage() { arch::fence_async_proxy(); }

  /// wgmma reads the fragments' registers until it has finished, so this waits for it. The overlap comes from the other
  /// warpgroups, which dequantise meanwhile.
  __device__ __forceinline__ static void multiply_fragments(
      const WeightFragments (&fragments)[Shape::kPackedTilesAtOnce], std::uint32_t tokens,
      const QuantizedMainloopArgs& args, Accumulators<Shape>& acc) {
    constexpr bool kOneMTile = Shape::kMTiles == 1;
    const std::uint64_t first = arch::descriptor(tokens);
    pin<Shape::kMTiles, Shape::kTileRows>(acc);
    with_width<Shape::kTileRows, kCoarseWidthStep>(
        args.rows, [&](auto width) __attribute__((always_inline)) {
          arch::wgmma_fence();
#pragma unroll
          for (int i = 0; i < 4 * Shape::kPackedTilesAtOnce; ++i) {
            const int packed_tile = kOneMTile ? i / 4 : i % 2;
            const int mma_k = kOneMTile ? i % 4 : i / 2;
            const int offset =
                arch::descriptor_offset(0, mma_k) - (kOneMTile ? packed_tile * (args.token_pitch >> 4) : 0);
            arch::Wgmma<width.value>::template run<Type>(acc.values[kOneMTile ? 0 : packed_tile],
                                                         fragments[packed_tile][mma_k], first + offset, true);
          }
          arch::wgmma_commit();
          arch::wgmma_wait<0>();
        });
    pin<Shape::kMTiles, Shape::kTileRows>(acc);
  }

 private:
  static constexpr int kCoarseWidthStep = 16;  // finer would only add code: each format has its own copy of it

  template <int MTiles, int N>
  __device__ __forceinline__ static void pin(Accumulators<Shape>& acc) {
#pragma unroll
    for (int m_tile = 0; m_tile < MTiles; ++m_tile) arch::pin<N / 2>(acc.values[m_tile]);
  }

  // The loop of long batches, whose stages hold one k-tile each. The tensor cores queue only a few wgmma, and any other
  // instruction is slow while they work, so they run dry if all of a stage's bookkeeping stands in one place. Half of
  // it therefore stands in the middle of the k-tile.
  template <int N>
  __device__ __forceinline__ static void run_two_m_tiles(const MainloopArgs& args, Pipeline<Shape>& pipeline,
                                                         Accumulators<Shape>& acc) {
    StageDescriptors stage(pipeline, args.weight_offset, args.token_pitch);
    const auto multiply_half = [&](int first_k, bool accumulates) __attribute__((always_inline)) {
      arch::wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int mma_k = first_k + i / 2;
        arch::Wgmma<N>::template run<Type, Shape::kTransposed>(acc.values[i % 2],
                                                               stage.weights<Shape::kTransposed>(i % 2 * 64, mma_k),
                                                               stage.tokens(mma_k), i >= 2 || accumulates);
      }
      arch::wgmma_commit();
    };
    const bool releases = lane_index() == 0;
    std::uint32_t held = 0;  // the empty barrier of the stage before
    pin<2, N>(acc);
    __builtin_assume(args.range.k_tiles > 0);
#pragma unroll 1
    for (int k_tile = 0; k_tile < args.range.k_tiles; ++k_tile) {
      pipeline.wait_until_full();
      arch::fence_async_proxy();
      multiply_half(0, k_tile > 0 || args.accumulates);
      arch::wgmma_wait<1>();
      arch::arrive_if(held, releases && k_tile > 0);
      held = pipeline.empty().address();
      pipeline.advance();
      multiply_half(2, true);
      stage.follow(pipeline);
    }
    arch::wgmma_wait<0>();
    pin<2, N>(acc);
    arch::arrive_if(held, releases);
  }

  template <int N>
  __device__ __forceinline__ static void run_one_m_tile(const MainloopArgs& args, Pipeline<Shape>& pipeline,
                                                        Accumulators<Shape>& acc) {
    // With a wide tile, one commit group stays in flight while the warp waits for the next stage, so each stage is
    // released one iteration late. A narrow tile is soon multiplied, and its stage is better released at once.
    constexpr int kPending = Shape::kTileRows > 32 ? 1 : 0;
    arch::Barrier* held = nullptr;
    pin<1, N>(acc);
    pipeline.for_each_stage(
        args.range, [&](int first, int k_tiles) __attribute__((always_inline)) {
          std::uint64_t weights = arch::descriptor(pipeline.weights() + args.weight_offset);
          std::uint64_t tokens =
              arch::descriptor(pipeline.tokens(0, args.token_pitch) + args.first_row * kSmemRowBytes);
          pipeline.wait_until_full();
          arch::fence_async_proxy();
          for_each_k_tile(
              k_tiles, [&](int k_tile) __attribute__((always_inline)) {
                arch::wgmma_fence();
#pragma unroll
                for (int mma_k = 0; mma_k < 4; ++mma_k) {
                  arch::Wgmma<N>::template run<Type, Shape::kTransposed>(
                      acc.values[0], weights + arch::weight_offset<Shape::kTransposed>(0, mma_k),
                      tokens + arch::descriptor_offset(0, mma_k), mma_k > 0 || first + k_tile > 0 || args.accumulates);
                }
                arch::wgmma_commit();
                weights += args.weight_pitch / 16;
                tokens -= args.token_pitch / 16;
              });
          arch::wgmma_wait<kPending>();
          if (kPending > 0 && first > 0 && lane_index() == 0) held->arrive();
          held = &pipeline.empty();
          if (kPending == 0 && lane_index() == 0) held->arrive();
        });
    arch::wgmma_wait<0>();
    pin<1, N>(acc);
    if (kPending > 0 && lane_index() == 0) held->arrive();
  }
};

}  // namespace moiety::cuda
