// The experts kernel on mma.sync and cp.async. It needs only sm_80.
#pragma once

#include "backends/cuda/experts/grouped/kernel.cuh"
#include "backends/cuda/gemm/copy_sm80.cuh"
#include "backends/cuda/gemm/mainloop_sm80.cuh"

namespace moiety::cuda {

/// Every warp gets the same number of registers, so the largest tile has room for only two that load.
template <int Index, bool Large = (kTileShapes[Index].blocks > 1)>
using PortableShape = BlockShape<Index, Large ? 1 : 2, Large ? 1 : 4>;

template <class Shape, DType Type>
__global__ void __launch_bounds__(Shape::kThreads, 1) portable_experts(const __grid_constant__ Job job) {
  Block<Shape, Type> block(job);
  if (block.warp_multiplies()) {
    block.template multiply<MmaSteps<Shape, Type>>();
  } else {
    block.serve(ThreadCopies<Shape>());
  }
}

template <DType Type, int Index>
ExpertsKernel experts_kernel() {
  using Shape = PortableShape<Index>;
  return {reinterpret_cast<const void*>(portable_experts<Shape, Type>), Shape::kThreads, sizeof(BlockMemory<Shape>)};
}

}  // namespace moiety::cuda
