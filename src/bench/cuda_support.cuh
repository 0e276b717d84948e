// What the benchmark's CUDA files share.
#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <type_traits>

#include "backends/cuda/runtime/api.hpp"
#include "bench/machine.hpp"

namespace moiety::bench {

/// The library's `check` clears the last error of the library's CUDA runtime. This also clears that of the benchmark's,
/// so that a later launch is not blamed for it.
inline void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) cudaGetLastError();
  cuda::check(status, what);
}

template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

inline Owned<cudaEvent_t> make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "create an event");
  return {event, cudaEventDestroy};
}

/// Waits for `stop`.
inline double elapsed_us(cudaEvent_t start, cudaEvent_t stop) {
  float milliseconds = 0;
  check(cudaEventSynchronize(stop), "finish the timed work");
  check(cudaEventElapsedTime(&milliseconds, start, stop), "read a time");
  return milliseconds * 1e3;
}

Rates measure_cuda_rates(const Machine& machine, DType dtype, bool try_cublas);
std::optional<double> cublas_fp8_rate(const Machine& machine);

}  // namespace moiety::bench
