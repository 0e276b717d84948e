// Launches chained by programmatic dependent launch: a kernel may start while the one before it still runs.
//
// Every kernel calls wait_for_previous_kernel(), even if it shares nothing, since the next kernel's wait must imply
// that all earlier ones have finished. Before its wait, a thread may touch only what is certain to be finished: what
// was so when the previous kernel let this one start. It must read that past L1. The one exception is lone/mail.cuh.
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

/// The next kernel may start once every block has called this or ended. A kernel that writes weights, factors or
/// tables must not call it: later kernels may read those before they wait.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace moiety::cuda
