// The warps that multiply. Weights are the multiply's M side and tokens its N side, so a tile pays for its own tokens
// only, and every width sums over K in the same order.
#pragma once

#include "backends/cuda/experts/grouped/epilogue.cuh"
#include "backends/cuda/experts/grouped/nan_guard.cuh"
#include "backends/cuda/experts/grouped/queues.cuh"
#include "backends/cuda/gemm/mainloop_dequant.cuh"

namespace moiety::cuda {

template <class Shape, DType Type, class Steps>
class Multiplier {
 public:
  __device__ Multiplier(const Job& job, Queues& queues, Stages<Shape> stages, Staging<Shape>& staging, int warp)
      : job_(job), queues_(queues), stages_(stages), epilogue_(job, staging, warp), warp_(warp) {}

  __device__ __forceinline__ void run() {
    queues_.for_each_work([&](const Work& work, Cursor<Queues::kWorks> at) __attribute__((always_inline)) {
      if (work.kind == WorkKind::kShrink) {
        shrink(work);
      } else {
        multiply(work);
      }
      queues_.stored[at.index].arrive_as_warp();
    });
  }

 private:
  __device__ __forceinline__ static Run uniform(Run run) {
    return {first_lane(run.slices), first_lane(run.step_slices)};
  }

  // A warp has one strip. Warps that multiply together take only the rows of their strips; one of them that has no
  // strip multiplies whatever lies there, and stores nothing.
  __device__ __forceinline__ void shrink(const Work& work) {
    const int strips = first_lane(work.strips);
    const int first_strip = warp_ / Steps::kWarpsTogether * Steps::kWarpsTogether;
    if (first_strip >= strips) return pass_over(work.base);
    const int last_strip = min(first_strip + Steps::kWarpsTogether, strips) - 1;
    const int first_row = first_lane(work.shrunk_strips[first_strip].low / Shape::kWidthStep * Shape::kWidthStep);
    const int rows = first_lane(work.shrunk_strips[last_strip].high - first_row);
    Steps::template run_tiles<1>({.run = uniform(work.base),
                                  .weight_offset = warp_ / 4 * 4 * kStripSliceBytes,
                                  .weight_pitch = strips * kStripSliceBytes,
                                  .token_pitch = first_lane(work.token_pitch),
                                  .first_row = first_row,
                                  .rows = rows},
                                 stages_, sums_);
    epilogue_.finish_shrink(sums_, work, first_row, rows);
  }

  __device__ __forceinline__ void multiply(const Work& work) {
    const int groups = first_lane(work.groups);
    if (warp_ / 4 >= groups) {
      pass_over(work.base);
      if (work.expand.slices > 0) pass_over(work.expand);
      return;
    }
    const int rows = first_lane(work.rows);
    const bool quantized = Shape::kTakesQuantized && first_lane(work.quantized) != 0;
    if constexpr (Shape::kTakesQuantized) {
      if (quantized) multiply_quantized(work, rows);
    }
    // Plain weights fill their last step with zeros, so that they and the expand make one run. An expand that must be
    // screened follows it step by step.
    const Run expand = uniform(work.expand);
    int unscreened = first_lane(work.screens_b) != 0 ? expand.slices : 0;
    TileSteps steps{
        .run = {(quantized ? 0 : first_lane(work.base.slices)) + expand.slices - unscreened, expand.step_slices},
        .weight_offset = warp_ / 4 * Shape::kGroupSliceBytes,
        .weight_pitch = groups * Shape::kGroupSliceBytes,
        .token_pitch = first_lane(work.token_pitch),
        .rows = rows,
        .continues_sums = quantized};
#pragma unroll 1
    while (true) {
      if (steps.run.slices > 0) Steps::template run_tiles<Shape::kBlocks>(steps, stages_, sums_);
      if (unscreened == 0) break;
      steps.run.slices = min(unscreened, steps.run.step_slices);
      steps.continues_sums = true;
      screen_next_step(work, steps, unscreened);
      unscreened -= steps.run.slices;
    }
    epilogue_.finish_multiply(sums_, work, rows);
  }

  __device__ __forceinline__ void screen_next_step(const Work& work, const TileSteps& steps, int slices_left) {
    stages_.wait_until_full();
    const BScreen<Shape, Type> screen(stages_.records() + steps.weight_offset, steps.weight_pitch, warp_);
    if (!screen.is_finite(steps.run.slices)) {
      const Product& product = work.product(job_);
      const Strip* strips = product.strips + std::int64_t{work.first_row} * product.strips_per_row;
      screen.quarantine(steps.run.slices, strips + (work.expand.slices - slices_left) * kStripsPerSlice, sums_);
    }
    // A multiply that four warps issue together reads the rows of all four.
    if constexpr (Steps::kWarpsTogether > 1) ptx::sync_threads(1 + warp_ / 4, 4 * kWarpSize);
  }

  __device__ __forceinline__ void pass_over(Run run) {
    stages_.consume(uniform(run), [](int /*slices*/) {});
  }

  __device__ __forceinline__ void multiply_quantized(const Work& work, int rows) {
    const Product& product = job_.banks[first_lane(work.bank)].products[first_lane(work.phase)];
    const QuantizedSteps steps{uniform(work.base), first_lane(work.token_pitch), rows, warp_};
    if constexpr (Shape::kFp8Tokens) {
      Steps::run_fp8(product, work, steps, stages_, sums_);
    } else {
      run_decoded_steps<Shape, Type, Steps>(product.records, work.expert, steps, stages_, sums_);
    }
  }

  const Job& job_;
  Queues& queues_;
  Stages<Shape> stages_;
  Epilogue<Shape, Type> epilogue_;
  const int warp_;
  Sums<Shape> sums_{};
};

}  // namespace moiety::cuda
