// The grouped kernel's entry point for mma.sync and cp.async. It needs only sm_80.
#pragma once

#include "backends/cuda/experts/grouped/kernel.cuh"
#include "backends/cuda/gemm/copy_sm80.cuh"
#include "backends/cuda/gemm/mainloop_sm80.cuh"

namespace moiety::cuda {

/// Without setmaxnreg every warp has as many registers as a consumer, so the largest tile can afford only two
/// producers.
template <int Index, bool Large = (kTileShapes[Index].m_tiles > 1)>
using PortableShape = BlockShape<Index, Large ? 1 : 2, Large ? 1 : 4>;

template <class Shape, DType Type>
__global__ void __launch_bounds__(Shape::kThreads, 1) grouped_gemm_sm80(const __grid_constant__ ExpertsParams params) {
  ThreadBlock<Shape, Type> block(params);
  if (block.is_consumer()) {
    block.template consume<MainloopSm80<Shape, Type>>();
  } else {
    block.run_other_roles(CopySm80<Shape>());
  }
}

template <DType Type, int Index>
GroupedKernel grouped_kernel() {
  using Shape = PortableShape<Index>;
  return {reinterpret_cast<const void*>(grouped_gemm_sm80<Shape, Type>), Shape::kThreads, sizeof(SharedStorage<Shape>)};
}

}  // namespace moiety::cuda
