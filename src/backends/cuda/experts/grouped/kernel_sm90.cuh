// The experts kernel on wgmma and TMA.
#pragma once

#include "backends/cuda/experts/grouped/kernel.cuh"
#include "backends/cuda/gemm/copy_sm90.cuh"
#include "backends/cuda/gemm/mainloop_sm90.cuh"

namespace moiety::cuda {

template <int Index>
using HopperShape = BlockShape<Index, 2, (kTileShapes[Index].tile_rows <= 16 ? 2 : 4)>;

template <class Shape, DType Type>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    experts(const __grid_constant__ Job job, const __grid_constant__ WeightMaps maps) {
  // Large tiles, and decoded weights, need more than an even share of the registers.
  constexpr bool kMovesRegisters = Shape::kGroups == 4 || Shape::kTileRows > 128;
  constexpr int kLoaderRegisters = Shape::kGroups * Shape::kBlocks == 4 && Shape::kTakesQuantized ? 48 : 56;
  constexpr int kMultiplierRegisters = Shape::kGroups == 4 ? 96 : 256 - kLoaderRegisters;

  const BulkCopies<Shape> copies{maps};
  if (warp_index() == 2) copies.prefetch_maps(job);
  Block<Shape, Type> block(job);
  if (block.warp_multiplies()) {
    if constexpr (kMovesRegisters) ptx::grow_registers<kMultiplierRegisters>();
    block.template multiply<WgmmaSteps<Shape, Type>>();
  } else {
    if constexpr (kMovesRegisters) ptx::shrink_registers<kLoaderRegisters>();
    block.serve(copies);
  }
}

template <DType Type, int Index>
ExpertsKernel experts_kernel() {
  using Shape = HopperShape<Index>;
  return {reinterpret_cast<const void*>(experts<Shape, Type>), Shape::kThreads, sizeof(BlockMemory<Shape>)};
}

}  // namespace moiety::cuda
