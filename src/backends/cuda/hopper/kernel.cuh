// The persistent experts kernel: shrink-up, up, shrink-down and down, all through one pipeline.
// An adapter's expand is further steps of the base product's K loop, with B as the weights.
#pragma once

#include "backends/cuda/hopper/multiplier.cuh"
#include "backends/cuda/hopper/weight_loader.cuh"
#include "backends/cuda/pipeline/scheduler.cuh"
#include "backends/cuda/pipeline/token_loader.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {

template <int Index>
struct BlockShape {
  static constexpr int kTileRows = kTileShapes[Index].tile_rows;
  static constexpr int kGroups = kTileShapes[Index].groups;
  static constexpr int kBlocks = kTileShapes[Index].blocks;
  static constexpr int kSlices = kTileShapes[Index].slices;
  static constexpr int kStages = kTileShapes[Index].stages;
  static constexpr bool kReadsRecords = kTileShapes[Index].record_slices > 0;
  static constexpr bool kFp8Tokens = kTileShapes[Index].fp8_tokens;
  static constexpr int kTokenSlices = std::max(kSlices, kTileShapes[Index].record_slices / (kFp8Tokens ? 2 : 1));
  static constexpr int kWeightBytes = kTileShapes[Index].weight_bytes();
  static constexpr int kShrinkStrips = kTileShapes[Index].strips_per_shrink();
  static constexpr int kGroupRows = 64 * kBlocks;
  static constexpr int kWeightRows = kGroups * kGroupRows;

  // The warps, in order.
  static constexpr int kMultiplyingWarps = 4 * kGroups;
  static constexpr int kWeightWarps = 2;
  static constexpr int kSchedulerWarp = kMultiplyingWarps + kWeightWarps;
  static constexpr int kPublisherWarp = kSchedulerWarp + 1;
  static constexpr int kTokenWarps = kTileRows <= 16 ? 1 : 4;
  static constexpr int kThreads = (kPublisherWarp + 1 + kTokenWarps) * kWarpSize;

  // Large tiles, and decoded weights, need more than an even share of the registers.
  static constexpr bool kMovesRegisters = kThreads >= 512 && (kBlocks * kTileRows > 128 || kReadsRecords);
  static constexpr int kLoaderRegisters = kWeightRows > 128 && kReadsRecords ? 48 : 56;
  static constexpr int kMultiplierRegisters = kGroups == 4 ? 96 : 256 - kLoaderRegisters;
};

template <class Shape>
struct BlockMemory {
  Stages<Shape> stages;
  Staging<Shape> staging[Shape::kGroups];
  Queues queues;
  RingBarriers<Shape::kStages> ring;
};

template <class Shape, DType Type>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    experts(const __grid_constant__ Job job, const __grid_constant__ WeightMaps maps) {
  extern __shared__ __align__(1024) std::uint8_t shared_bytes[];
  auto& [stages, staging, queues, ring] = *reinterpret_cast<BlockMemory<Shape>*>(shared_bytes);
  const int warp = first_lane(warp_index());

  constexpr int kLoadingWarps = Shape::kWeightWarps + Shape::kTokenWarps;
  if (warp == 0) ring.init(kLoadingWarps * kWarpSize, Shape::kMultiplyingWarps);
  if (warp == 1) queues.init(kLoadingWarps, Shape::kMultiplyingWarps);
  if (warp == 2 && lane_index() < int{kBanks} * kPhases) {
    const int bank = lane_index() / kPhases;
    const int phase = lane_index() % kPhases;
    const Product& product = job.banks[bank].products[phase];
    if (product.depth > 0 && product.records.codes == Codes::kNone) ptx::prefetch_map(maps.of[bank][phase]);
  }
  if (warp == 3) prefetch_parameter(job);
  ptx::fence_async_proxy();
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  if (warp < Shape::kMultiplyingWarps) {
    if constexpr (Shape::kMovesRegisters) ptx::grow_registers<Shape::kMultiplierRegisters>();
    Multiplier<Shape, Type>(job, queues, stages, ring, staging[warp / 4], warp).run();
  } else {
    if constexpr (Shape::kMovesRegisters) ptx::shrink_registers<Shape::kLoaderRegisters>();
    if (warp < Shape::kSchedulerWarp) {
      WeightLoader<Shape>(job, maps, queues, stages, ring, warp - Shape::kMultiplyingWarps).run();
    } else if (warp == Shape::kSchedulerWarp) {
      Scheduler<Shape>(job, queues).run();
    } else if (warp == Shape::kPublisherWarp) {
      publish_results(job, queues);
    } else {
      TokenLoader<Shape>(job, queues, stages, ring, warp - Shape::kPublisherWarp - 1).run();
    }
  }
}

template <DType Type, int Index>
ExpertsKernel experts_kernel() {
  using Shape = BlockShape<Index>;
  static_assert(sizeof(BlockMemory<Shape>) <= 227 * 1024);
  static_assert(kTileShapes[Index].strips_per_shrink() <= kMaxStripsPerShrink);
  return {experts<Shape, Type>, Shape::kThreads, sizeof(BlockMemory<Shape>)};
}

}  // namespace moiety::cuda
