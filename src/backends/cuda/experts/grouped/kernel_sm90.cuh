// The grouped kernel's entry point for wgmma and TMA.
#pragma once

#include "backends/cuda/experts/grouped/kernel.cuh"
#include "backends/cuda/gemm/copy_sm90.cuh"
#include "backends/cuda/gemm/mainloop_sm90.cuh"

namespace moiety::cuda {

template <int Index>
using HopperShape = BlockShape<Index, 2, (kTileShapes[Index].tile_rows <= 16 ? 2 : 4)>;

template <class Shape, DType Type>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    grouped_gemm_sm90(const __grid_constant__ ExpertsParams params, const __grid_constant__ WeightMaps maps) {
  // With large tiles or four warpgroups, consumers need more than an even share of the registers.
  constexpr bool kMovesRegisters = Shape::kWarpgroups == 4 || Shape::kTileRows * Shape::kMTiles > 128;
  constexpr bool kFourQuantizedMTiles = Shape::kWarpgroups * Shape::kMTiles == 4 && Shape::kTakesQuantized;
  constexpr int kProducerRegisters = !kFourQuantizedMTiles ? 56 : Shape::kFp8Tokens ? 40 : 48;
  constexpr int kConsumerRegisters = Shape::kWarpgroups == 4 ? 96 : 256 - kProducerRegisters;

  const CopySm90<Shape> copies{maps};
  if (warp_index() == 2) copies.prefetch_maps(params);
  ThreadBlock<Shape, Type> block(params);
  if (block.is_consumer()) {
    if constexpr (kMovesRegisters) arch::allocate_registers<kConsumerRegisters>();
    block.template consume<MainloopSm90<Shape, Type>>();
  } else {
    if constexpr (kMovesRegisters) arch::release_registers<kProducerRegisters>();
    block.run_other_roles(copies);
  }
}

template <DType Type, int Index>
GroupedKernel grouped_kernel() {
  using Shape = HopperShape<Index>;
  return {reinterpret_cast<const void*>(grouped_gemm_sm90<Shape, Type>), Shape::kThreads, sizeof(SharedStorage<Shape>)};
}

}  // namespace moiety::cuda
