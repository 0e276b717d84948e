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
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int slice = i / 2;
      const int k = i % 2 * 2;
      const uint4 b = ptx::load_matrices(tokens - slice * steps.token_pitch +
                                         ptx::swizzled(lane_index() % 8, 2 * k + lane_index() / 8));
      ptx::mma<Type>(sums.values[0], ptx::as_operand(fragments[slice][k]), {b.x, b.y});
      ptx::mma<Type>(sums.values[0], ptx::as_operand(fragments[slice][k + 1]), {b.z, b.w});
    }
  }
};

}  // namespace moiety::cuda
