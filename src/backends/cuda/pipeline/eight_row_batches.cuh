// Decoded weights times at most eight tokens, which is most tiles of a decode step.
#pragma once

#include "backends/cuda/pipeline/decoded_steps.cuh"
#include "backends/cuda/runtime/mma.cuh"

namespace moiety::cuda {

template <class Shape, DType Type>
struct EightRowBatches {
  __device__ __forceinline__ static void begin_step() {}

  __device__ __forceinline__ static void multiply_batch(const SliceFragments (&fragments)[2], std::uint32_t tokens,
                                                        const RecordSteps& steps, Sums<Shape>& sums) {
    uint4 b[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      b[i] = ptx::load_matrices(tokens - i / 2 * steps.token_pitch +
                                ptx::swizzled(lane_index() % 8, i % 2 * 4 + lane_index() / 8));
    }
    // This changes no bit. Without it ptxas moves each load down to its use, and the warp waits for one after another.
    b[0].x |= b[1].x & b[2].x & b[3].x & fragments[1][0][0] & steps.token_pitch & 1;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ptx::mma<Type>(sums.values[0], ptx::as_operand(fragments[i / 2][i % 2 * 2]), {b[i].x, b[i].y});
      ptx::mma<Type>(sums.values[0], ptx::as_operand(fragments[i / 2][i % 2 * 2 + 1]), {b[i].z, b[i].w});
    }
  }
};

}  // namespace moiety::cuda
