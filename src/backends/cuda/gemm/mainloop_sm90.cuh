// The K loops on wgmma.
#pragma once

#include "backends/cuda/arch/wgmma.cuh"
#include "backends/cuda/gemm/dequantize.cuh"
#include "backends/cuda/gemm/mainloop.cuh"
#include "backends/cuda/gemm/mainloop_sm90_fp8.cuh"

namespace moiety::cuda {

template <class Shape, DType Type>
class WgmmaSteps {
 public:
  static constexpr int kWarpsTogether = 4;

  template <int Blocks>
  __device__ __forceinline__ static void run_tiles(const TileSteps& steps, Stages<Shape>& stages, Sums<Shape>& sums) {
    with_width<Shape::kTileRows, Shape::kWidthStep>(
        steps.rows, [&](auto width) __attribute__((always_inline)) {
          run_tiles_of_width<Blocks, width.value>(steps, stages, sums);
        });
  }

  __device__ __forceinline__ static void run_fp8(const Product& product, const Work& work, const QuantizedSteps& steps,
                                                 Stages<Shape>& stages, Sums<Shape>& sums) {
    with_width<Shape::kTileRows, kCoarseWidthStep>(
        steps.rows, [&](auto width) __attribute__((always_inline)) {
          run_fp8_steps<Shape, width.value>(product, work, steps, stages, sums);
        });
  }

  __device__ __forceinline__ static void begin_step() { ptx::fence_async_proxy(); }

  /// wgmma reads its registers until it has finished, so a group decodes while another one multiplies.
  __device__ __forceinline__ static void multiply_batch(const SliceFragments (&fragments)[Shape::kBatchRecords],
                                                        std::uint32_t tokens, const QuantizedSteps& steps,
                                                        Sums<Shape>& sums) {
    constexpr bool kOneBlock = Shape::kBlocks == 1;
    const std::uint64_t first = ptx::descriptor(tokens);
    pin<Shape::kBlocks, Shape::kTileRows>(sums);
    with_width<Shape::kTileRows, kCoarseWidthStep>(
        steps.rows, [&](auto width) __attribute__((always_inline)) {
          ptx::wgmma_fence();
#pragma unroll
          for (int i = 0; i < 4 * Shape::kBatchRecords; ++i) {
            const int record = kOneBlock ? i / 4 : i % 2;
            const int k = kOneBlock ? i % 4 : i / 2;
            const int offset = ptx::descriptor_offset(0, k) - (kOneBlock ? record * (steps.token_pitch >> 4) : 0);
            ptx::Wgmma<width.value>::template run<Type>(sums.values[kOneBlock ? 0 : record], fragments[record][k],
                                                        first + offset, true);
          }
          ptx::wgmma_commit();
          ptx::wgmma_wait<0>();
        });
    pin<Shape::kBlocks, Shape::kTileRows>(sums);
  }

 private:
  static constexpr int kCoarseWidthStep = 16;  // finer would only add code: each format has its own copy

  template <int Blocks, int N>
  __device__ __forceinline__ static void pin(Sums<Shape>& sums) {
#pragma unroll
    for (int block = 0; block < Blocks; ++block) ptx::pin<N / 2>(sums.values[block]);
  }

  template <int Blocks, int N>
  __device__ __forceinline__ static void run_tiles_of_width(const TileSteps& steps, Stages<Shape>& stages,
                                                            Sums<Shape>& sums) {
    // A narrow step is soon multiplied, and its stage is better given back at once. A wide one overlaps the next.
    constexpr int kPending = Shape::kTileRows > 32 ? 1 : 0;
    ptx::Barrier* held = nullptr;
    pin<Blocks, N>(sums);
    stages.for_each_step(
        steps.run, [&](int first, int slices) __attribute__((always_inline)) {
          std::uint64_t weights = ptx::descriptor(stages.weights() + steps.weight_offset);
          std::uint64_t tokens =
              ptx::descriptor(stages.tokens(0, steps.token_pitch) + steps.first_row * kSliceRowBytes);
          stages.wait_until_full();
          ptx::fence_async_proxy();
          for_each_slice(
              slices, [&](int slice) __attribute__((always_inline)) {
                ptx::wgmma_fence();
#pragma unroll
                for (int i = 0; i < 4 * Blocks; ++i) {
                  const int k = i / Blocks;
                  ptx::Wgmma<N>::template run<Type>(
                      sums.values[i % Blocks], weights + ptx::descriptor_offset(i % Blocks * 64, k),
                      tokens + ptx::descriptor_offset(0, k), k > 0 || first + slice > 0 || steps.continues_sums);
                }
                ptx::wgmma_commit();
                weights += steps.weight_pitch / 16;
                tokens -= steps.token_pitch / 16;
              });
          ptx::wgmma_wait<kPending>();
          if (kPending > 0 && first > 0 && lane_index() == 0) held->arrive();
          held = &stages.empty();
          if (kPending == 0 && lane_index() == 0) held->arrive();
        });
    ptx::wgmma_wait<0>();
    pin<Blocks, N>(sums);
    if (kPending > 0 && lane_index() == 0) held->arrive();
  }
};

}  // namespace moiety::cuda
