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
  static constexpr int kWarpgroups = kTileShapes[Index].warpgroups;
  static constexpr int kMTiles = kTileShapes[Index].m_tiles;
  static constexpr int kWidthStep =
      kTileShapes[Index].engine == Engine::kHopper ? 8 : 16;  // a multiply takes tokens in multiples of it
  static constexpr bool kTakesQuantized = kTileShapes[Index].quantized != Quantized::kRefused;
  static constexpr bool kFp8Tokens = kTileShapes[Index].quantized == Quantized::kTimesFp8Tokens;
  static constexpr int kKTilesAtOnce = kTileShapes[Index].k_tiles_at_once();
  static constexpr int kPackedTilesAtOnce = kKTilesAtOnce * kMTiles;
  static constexpr int kWarpgroupRows = 64 * kMTiles;
  static constexpr int kWarpgroupTileBytes = kWarpgroupRows * kSmemRowBytes;  // of plain weights

  // The warps, in order.
  static constexpr int kConsumerWarps = 4 * kWarpgroups;
  static constexpr int kWeightWarps = WeightWarps;
  static constexpr int kSchedulerWarp = kConsumerWarps + kWeightWarps;
  static constexpr int kPublisherWarp = kSchedulerWarp + 1;
  static constexpr int kTokenWarps = TokenWarps;
  static constexpr int kThreads = (kPublisherWarp + 1 + kTokenWarps) * kWarpSize;
};

/// A block's shared memory. The stages follow it, as many as the GPU has room for.
template <class Shape>
struct alignas(1024) SharedStorage {
  EpilogueBuffers<Shape> buffers[Shape::kWarpgroups];
  Queues queues;
  RingBarriers<kMaxStages> stage_barriers;
};

template <class Shape, DType Type>
class ThreadBlock {
 public:
  /// Returns once the plan can be read.
  __device__ __forceinline__ explicit ThreadBlock(const ExpertsParams& params)
      : params_(params), warp_(first_lane(warp_index())) {
    constexpr int kProducerWarps = Shape::kWeightWarps + Shape::kTokenWarps;
    if (warp_ == 0) memory().stage_barriers.init(kProducerWarps * kWarpSize, Shape::kConsumerWarps);
    if (warp_ == 1) memory().queues.init(kProducerWarps, Shape::kConsumerWarps);
    // Without the wait, only a fence drops what L1 holds of an earlier plan.
    if (warp_ == 2 && params.follows_transform) __threadfence();
    if (warp_ == 3) prefetch_parameter(params);
    arch::fence_async_proxy();
    __syncthreads();
    if (!params.follows_transform) wait_for_previous_kernel();
    let_next_kernel_start();
  }

  __device__ __forceinline__ bool is_consumer() const { return warp_ < Shape::kConsumerWarps; }

  /// `Mainloop` runs the K loops.
  template <class Mainloop>
  __device__ __forceinline__ void consume() {
    Consumer<Shape, Type, Mainloop>(params_, memory().queues, pipeline(), memory().buffers[warp_ / 4], warp_).run();
  }

  /// The job of each other warp. `copies` brings the base weights.
  template <class Copies>
  __device__ __forceinline__ void run_other_roles(const Copies& copies) {
    Queues& queues = memory().queues;
    if (warp_ < Shape::kSchedulerWarp) {
      WeightProducer<Shape>(params_, queues, pipeline(), warp_ - Shape::kConsumerWarps).run(copies);
    } else if (warp_ == Shape::kSchedulerWarp) {
      Scheduler<Shape>(params_, queues).run();
    } else if (warp_ == Shape::kPublisherWarp) {
      publish_results(params_, queues);
    } else {
      TokenProducer<Shape>(params_, queues, pipeline(), warp_ - Shape::kPublisherWarp - 1).run();
    }
    arch::wait_for_copies();
  }

 private:
  __device__ __forceinline__ static SharedStorage<Shape>& memory() {
    extern __shared__ __align__(1024) std::uint8_t shared_bytes[];
    return *reinterpret_cast<SharedStorage<Shape>*>(shared_bytes);
  }
  __device__ __forceinline__ Pipeline<Shape> pipeline() const {
    return {params_.stages, memory().stage_barriers, reinterpret_cast<std::uint8_t*>(&memory() + 1)};
  }

  const ExpertsParams& params_;
  const int warp_;
};

}  // namespace moiety::cuda
