#pragma once

#include <type_traits>

#include "backends/cuda/gemm/accumulators.cuh"
#include "backends/cuda/gemm/pipeline.cuh"

namespace moiety::cuda {

/// Steps whose operands both lie in the stages as 16-bit tiles, as one group of four warps sees them.
struct MainloopArgs {
  KRange range;
  int weight_offset;  // of the group's rows in the first slice, in bytes
  int weight_pitch;   // from one slice to the next
  int token_pitch;
  int first_row;  // of the tokens
  int rows;
  bool accumulates;
};

/// Steps whose weights are quantised, as one warp sees them.
struct QuantizedMainloopArgs {
  KRange range;
  int token_pitch;
  int rows;
  int warp;
};

/// Calls `use` with the narrowest multiple of `Step` that holds `rows`, as a constant. Further columns will hold junk.
template <int High, int Step, int Low = Step, class Use>
__device__ __forceinline__ void with_width(int rows, Use use) {
  if constexpr (Low == High) {
    use(std::integral_constant<int, Low>());
  } else {
    constexpr int kMiddle = (Low + High) / (2 * Step) * Step;
    if (rows <= kMiddle) {
      with_width<kMiddle, Step, Low>(rows, use);
    } else {
      with_width<High, Step, kMiddle + Step>(rows, use);
    }
  }
}

}  // namespace moiety::cuda
