// One block of the persistent experts kernel: shrink-up, up, shrink-down and down, all through one pipeline.
// An adapter's expand is further steps of the base product's K loop, with B as the weights.
#pragma once

#include "backends/cuda/experts/grouped/consumer.cuh"
#include "backends/cuda/experts/grouped/scheduler.cuh"
#include "backends/cuda/experts/grouped/tile_shapes.hpp"
#include "backends/cuda/experts/grouped/token_producer.cuh"
#include "backends/cuda/experts/grouped/weight_producer.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {

template <int Index, int WeightWarps, int TokenWarps>
struct BlockShape {
  static constexpr int kTileRows = kTileShapes[Index].tile_rows;
  static constexpr int kGroups = kTileShapes[Index].groups;
  static constexpr int kBlocks = kTileShapes[Index].blocks;
  static constexpr int kWidthStep =
      kTileShapes[Index].engine == Engine::kHopper ? 8 : 16;  // a multiply takes tokens in multiples of it
  static constexpr bool kTakesQuantized = kTileShapes[Index].quantized != Quantized::kRefused;
  static constexpr bool kFp8Tokens = kTileShapes[Index].quantized == Quantized::kTimesFp8Tokens;
  static constexpr int kBatchSlices = kTileShapes[Index].batch_slices();
  static constexpr int kBatchRecords = kBatchSlices * kBlocks;
  static constexpr int kGroupRows = 64 * kBlocks;
  static constexpr int kGroupSliceBytes = kGroupRows * kSliceRowBytes;  // of plain weights

  // The warps, in order.
  static constexpr int kMultiplyingWarps = 4 * kGroups;
  static constexpr int kWeightWarps = WeightWarps;
  static constexpr int kSchedulerWarp = kMultiplyingWarps + kWeightWarps;
  static constexpr int kPublisherWarp = kSchedulerWarp + 1;
  static constexpr int kTokenWarps = TokenWarps;
  static constexpr int kThreads = (kPublisherWarp + 1 + kTokenWarps) * kWarpSize;
};

/// A block's shared memory. The stages follow it, as many as the GPU has room for.
template <class Shape>
struct alignas(1024) BlockMemory {
  Staging<Shape> staging[Shape::kGroups];
  Queues queues;
  RingBarriers<kMaxStages> stage_barriers;
};

template <class Shape, DType Type>
class Block {
 public:
  /// Returns once the plan can be read.
  __device__ __forceinline__ explicit Block(const Job& job) : job_(job), warp_(first_lane(warp_index())) {
    constexpr int kLoadingWarps = Shape::kWeightWarps + Shape::kTokenWarps;
    if (warp_ == 0) memory().stage_barriers.init(kLoadingWarps * kWarpSize, Shape::kMultiplyingWarps);
    if (warp_ == 1) memory().queues.init(kLoadingWarps, Shape::kMultiplyingWarps);
    // Without the wait, only a fence drops what L1 holds of an earlier plan.
    if (warp_ == 2 && job.follows_operands) __threadfence();
    if (warp_ == 3) prefetch_parameter(job);
    ptx::fence_async_proxy();
    __syncthreads();
    if (!job.follows_operands) wait_for_previous_kernel();
    let_next_kernel_start();
  }

  __device__ __forceinline__ bool warp_multiplies() const { return warp_ < Shape::kMultiplyingWarps; }

  /// `Steps` runs the K loops.
  template <class Steps>
  __device__ __forceinline__ void multiply() {
    Multiplier<Shape, Type, Steps>(job_, memory().queues, stages(), memory().staging[warp_ / 4], warp_).run();
  }

  /// The job of each other warp. `copies` brings the base weights.
  template <class Copies>
  __device__ __forceinline__ void serve(const Copies& copies) {
    Queues& queues = memory().queues;
    if (warp_ < Shape::kSchedulerWarp) {
      WeightLoader<Shape>(job_, queues, stages(), warp_ - Shape::kMultiplyingWarps).run(copies);
    } else if (warp_ == Shape::kSchedulerWarp) {
      Scheduler<Shape>(job_, queues).run();
    } else if (warp_ == Shape::kPublisherWarp) {
      publish_results(job_, queues);
    } else {
      TokenLoader<Shape>(job_, queues, stages(), warp_ - Shape::kPublisherWarp - 1).run();
    }
    ptx::wait_for_copies();
  }

 private:
  __device__ __forceinline__ static BlockMemory<Shape>& memory() {
    extern __shared__ __align__(1024) std::uint8_t shared_bytes[];
    return *reinterpret_cast<BlockMemory<Shape>*>(shared_bytes);
  }
  __device__ __forceinline__ Stages<Shape> stages() const {
    return {job_.stages, memory().stage_barriers, reinterpret_cast<std::uint8_t*>(&memory() + 1)};
  }

  const Job& job_;
  const int warp_;
};

}  // namespace moiety::cuda
