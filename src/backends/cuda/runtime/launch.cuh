// Launches chained by programmatic dependent launch (PDL): on sm_90 and later, a kernel may start while the one before
// it in the stream still runs. Every kernel that `launch` starts keeps three rules.
//
// 1. It calls wait_for_previous_kernel() before it ends, even if it shares no data with that kernel. A wait covers only
//    one kernel, and this makes it imply that all earlier ones have finished too.
// 2. Before its wait, it reads only what was complete when the previous kernel let it start. L1 may hold older lines of
//    what an earlier kernel wrote, so it reads that past L1, or drops L1 first with a fence or an acquire. The pool's
//    tables need neither, since the host waits for a change to them before it launches another call.
// 3. Before its wait, it writes nothing in global memory that an earlier kernel may still use.
//
// Two places take results from a kernel that still runs, and order that themselves: experts/gemv/handoff.cuh, and the
// grouped kernel's `Progress` counters.
#pragma once

#include <type_traits>

#include "backends/cuda/runtime/api.hpp"

namespace moiety::cuda {

/// On the current device. More than 48 KB of shared memory needs cudaFuncSetAttribute first.
template <class... Args>
void launch(void (*kernel)(Args...), LaunchShape shape, Stream stream, const std::type_identity_t<Args>&... args) {
  const void* const arguments[] = {&args..., nullptr};
  launch_untyped(reinterpret_cast<const void*>(kernel), shape, stream, arguments);
}

/// Brings a kernel's parameter into the constant cache while there is time, before the wait. Read on demand, each of
/// its lines would cost a miss in turn.
template <class Parameter>
__device__ __forceinline__ void prefetch_parameter(const Parameter& parameter) {
  constexpr int kLineWords = 16;
  int sum = 0;
#pragma unroll
  for (int i = 0; i < sizeof(Parameter) / sizeof(int); i += kLineWords)
    sum += reinterpret_cast<const int*>(&parameter)[i];
  __nanosleep(sum & 1);  // a use that the compiler cannot drop
}

/// Returns once the previous kernel has finished and its writes are visible.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The next kernel may start once every block has called this or ended. A kernel that writes weights, factors or the
/// pool's tables must not call it, since later kernels read those before they wait.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace moiety::cuda
