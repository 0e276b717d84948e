// What the mainloops share. A mainloop is a consumer's loop over K: it waits for each stage, multiplies it into the
// accumulators, and releases it. There is no split-K, and every mainloop adds along K in the same order, so a token's
// bits depend on neither the tile shape nor the batch.
#pragma once

#include <type_traits>

#include "backends/cuda/gemm/accumulators.cuh"
#include "backends/cuda/gemm/pipeline.cuh"

namespace moiety::cuda {

/// For a mainloop whose operands both lie in the stages as 16-bit k-tiles, as one warpgroup sees them.
struct MainloopArgs {
  KRange range;
  int weight_offset;  // of the warpgroup's rows in a stage's first k-tile, in bytes
  int weight_pitch;   // bytes from one k-tile to the next
  int token_pitch;
  int first_row;  // of the tokens
  int rows;
  bool accumulates;
};

/// For a mainloop whose weights are quantised, as one warp sees them.
struct QuantizedMainloopArgs {
  KRange range;
  int token_pitch;
  int rows;
  int warp;
};

/// An MMA's N is a compile-time constant. This calls `use` with the smallest multiple of `Step` that holds `rows`. The
/// accumulators of the columns past `rows` will hold junk, which no epilogue stores.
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
