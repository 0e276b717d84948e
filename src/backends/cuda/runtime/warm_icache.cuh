#pragma once

#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {

/// Waits for the previous kernel, and calls run(true). A short kernel's time is mostly misses in the instruction cache.
/// So with `warms_icache` it first takes those misses in run(false), while the previous kernel still runs. That pass
/// must store nothing in global memory, and load nothing through L1 that the previous kernel may yet write. The barrier
/// after it keeps its use of shared memory apart from the live pass's.
template <class Run>
__device__ __forceinline__ void warm_icache_then_run(bool warms_icache, Run run) {
#pragma unroll 1
  for (int pass = warms_icache ? 0 : 1; pass < 2; ++pass) {
    if (pass == 1) wait_for_previous_kernel();
    run(pass == 1);
    if (pass == 0) __syncthreads();
  }
}

}  // namespace moiety::cuda
