// The K loops on mma.sync. A warp's sums lie as wgmma leaves them, so the two kernels share their epilogues.
#pragma once

#include "backends/cuda/arch/mma.cuh"
#include "backends/cuda/gemm/dequantize.cuh"
#include "backends/cuda/gemm/mainloop.cuh"

namespace moiety::cuda {

template <class Shape, DType Type>
class MmaSteps {
 public:
  static constexpr int kWarpsTogether = 1;

  template <int Blocks>
  __device__ __forceinline__ static void run_tiles(const TileSteps& steps, Stages<Shape>& stages, Sums<Shape>& sums) {
    if (!steps.continues_sums) sums.clear();
    const int lane = lane_index();
    const std::uint32_t weight_place = steps.weight_offset + swizzled(warp_index() % 4 * 16 + lane % 16, lane / 16);
    with_width<Shape::kTileRows, Shape::kWidthStep>(
        steps.rows, [&](auto width) __attribute__((always_inline)) {
          stages.consume(
              steps.run, [&](int slices) __attribute__((always_inline)) {
                std::uint32_t weights = stages.weights() + weight_place;
                std::uint32_t tokens =
                    stages.tokens(0, steps.token_pitch) + steps.first_row * kSliceRowBytes + token_place();
                for_each_slice(
                    slices, [&](int /*slice*/) __attribute__((always_inline)) {
                      multiply_slice<Blocks, width.value>(tokens, sums, [&](int block, int k) {
                        return ptx::load_matrices(along_k(weights, k) + block * 64 * kSliceRowBytes);
                      });
                      weights += steps.weight_pitch;
                      tokens -= steps.token_pitch;
                    });
              });
        });
  }

  __device__ __forceinline__ static void begin_step() {}

  __device__ __forceinline__ static void multiply_batch(const SliceFragments (&fragments)[Shape::kBatchRecords],
                                                        std::uint32_t tokens, const QuantizedSteps& steps,
                                                        Sums<Shape>& sums) {
    static_assert(Shape::kBlocks == 1, "two blocks leave no registers to decode in");
    with_width<Shape::kTileRows, Shape::kWidthStep>(
        steps.rows, [&](auto width) __attribute__((always_inline)) {
#pragma unroll
          for (int slice = 0; slice < Shape::kBatchSlices; ++slice) {
            multiply_slice<1, width.value>(tokens + token_place() - slice * steps.token_pitch, sums,
                                           [&](int /*block*/, int k) { return ptx::as_operand(fragments[slice][k]); });
          }
        });
  }

 private:
  /// This lane's row of the four matrices that hold sixteen tokens by sixteen inputs.
  __device__ __forceinline__ static std::uint32_t token_place() {
    return swizzled(lane_index() / 16 * 8 + lane_index() % 8, lane_index() / 8 % 2);
  }
  /// Moves an address in a tile's first sixteen inputs to its k-th sixteen.
  __device__ __forceinline__ static std::uint32_t along_k(std::uint32_t address, int k) { return address ^ k * 32; }

  template <int Blocks, int N, class Weights>
  __device__ __forceinline__ static void multiply_slice(std::uint32_t tokens, Sums<Shape>& sums, Weights weights) {
    // Unrolled, the largest tile has so few registers to spare that ptxas moves its sums about.
    constexpr int kUnrolled = Blocks * N > 192 ? 1 : 4;
#pragma unroll kUnrolled
    for (int k = 0; k < 4; ++k) {
      uint4 a[Blocks];
#pragma unroll
      for (int block = 0; block < Blocks; ++block) a[block] = weights(block, k);
#pragma unroll
      for (int row = 0; row < N; row += 16) {
        const uint4 b = ptx::load_matrices(along_k(tokens, k) + row * kSliceRowBytes);
#pragma unroll
        for (int block = 0; block < Blocks; ++block) {
          ptx::mma<Type>(&sums.values[block][row / 2], a[block], {b.x, b.y});
          ptx::mma<Type>(&sums.values[block][row / 2 + 4], a[block], {b.z, b.w});
        }
      }
    }
  }
};

}  // namespace moiety::cuda
