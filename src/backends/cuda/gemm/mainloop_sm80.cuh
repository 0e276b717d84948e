// The mainloops on mma.sync. A warp's accumulators lie as wgmma leaves them, so both engines share one epilogue.
#pragma once

#include "backends/cuda/arch/mma.cuh"
#include "backends/cuda/gemm/dequantize.cuh"
#include "backends/cuda/gemm/mainloop.cuh"

namespace moiety::cuda {

template <class Shape, DType Type>
class MainloopSm80 {
 public:
  // How many warps issue one MMA.
  static constexpr int kWarpsTogether = 1;

  template <int MTiles>
  __device__ __forceinline__ static void run_16bit(const MainloopArgs& args, Pipeline<Shape>& pipeline,
                                                   Accumulators<Shape>& acc) {
    if (!args.accumulates) acc.clear();
    const std::uint32_t first_weights = args.weight_offset + weight_place();
    with_width<Shape::kTileRows, Shape::kWidthStep>(
        args.rows, [&](auto width) __attribute__((always_inline)) {
          pipeline.consume(
              args.range, [&](int k_tiles) __attribute__((always_inline)) {
                std::uint32_t weights = pipeline.weights() + first_weights;
                std::uint32_t tokens =
                    pipeline.tokens(0, args.token_pitch) + args.first_row * kSmemRowBytes + token_place();
                for_each_k_tile(
                    k_tiles, [&](int /*k_tile*/) __attribute__((always_inline)) {
                      multiply_k_tile<MTiles, width.value>(
                          tokens, acc, [&](int m_tile, int mma_k) { return load_weights(weights, m_tile, mma_k); });
                      weights += args.weight_pitch;
                      tokens -= args.token_pitch;
                    });
              });
        });
  }

  __device__ __forceinline__ static void begin_stage() {}

  __device__ __forceinline__ static void multiply_fragments(
      const WeightFragments (&fragments)[Shape::kPackedTilesAtOnce], std::uint32_t tokens,
      const QuantizedMainloopArgs& args, Accumulators<Shape>& acc) {
    static_assert(Shape::kMTiles == 1, "two m-tiles leave no registers to dequantise in");
    with_width<Shape::kTileRows, Shape::kWidthStep>(
        args.rows, [&](auto width) __attribute__((always_inline)) {
#pragma unroll
          for (int k_tile = 0; k_tile < Shape::kKTilesAtOnce; ++k_tile) {
            multiply_k_tile<1, width.value>(
                tokens + token_place() - k_tile * args.token_pitch, acc,
                [&](int /*m_tile*/, int mma_k) { return arch::as_operand(fragments[k_tile][mma_k]); });
          }
        });
  }

 private:
  /// This lane's row of the four matrices that hold the warp's sixteen features by sixteen inputs.
  __device__ __forceinline__ static std::uint32_t weight_place() {
    const int lane = lane_index();
    const int warp = warp_index() % 4;
    return Shape::kTransposed ? swizzled(lane / 16 * 8 + lane % 8, warp * 2 + lane / 8 % 2)
                              : swizzled(warp * 16 + lane % 16, lane / 16);
  }
  __device__ __forceinline__ static uint4 load_weights(std::uint32_t place, int m_tile, int mma_k) {
    return Shape::kTransposed ? arch::load_transposed_matrices(place + (m_tile * 64 + mma_k * 16) * kSmemRowBytes)
                              : arch::load_matrices(along_k(place, mma_k) + m_tile * 64 * kSmemRowBytes);
  }
  /// This lane's row of the four matrices that hold sixteen tokens by sixteen inputs.
  __device__ __forceinline__ static std::uint32_t token_place() {
    return swizzled(lane_index() / 16 * 8 + lane_index() % 8, lane_index() / 8 % 2);
  }
  /// Advances a swizzled address by `mma_k` steps of 16 along K.
  __device__ __forceinline__ static std::uint32_t along_k(std::uint32_t address, int mma_k) {
    return address ^ mma_k * 32;
  }

  template <int MTiles, int N, class Weights>
  __device__ __forceinline__ static void multiply_k_tile(std::uint32_t tokens, Accumulators<Shape>& acc,
                                                         Weights weights) {
    // Unrolled, the largest tile has so few registers to spare that ptxas moves its accumulators about.
    constexpr int kUnrolled = MTiles * N > 192 ? 1 : 4;
#pragma unroll kUnrolled
    for (int mma_k = 0; mma_k < 4; ++mma_k) {
      uint4 a[MTiles];
#pragma unroll
      for (int m_tile = 0; m_tile < MTiles; ++m_tile) a[m_tile] = weights(m_tile, mma_k);
#pragma unroll
      for (int row = 0; row < N; row += 16) {
        const uint4 b = arch::load_matrices(along_k(tokens, mma_k) + row * kSmemRowBytes);
#pragma unroll
        for (int m_tile = 0; m_tile < MTiles; ++m_tile) {
          arch::mma<Type>(&acc.values[m_tile][row / 2], a[m_tile], {b.x, b.y});
          arch::mma<Type>(&acc.values[m_tile][row / 2 + 4], a[m_tile], {b.z, b.w});
        }
      }
    }
  }
};

}  // namespace moiety::cuda
