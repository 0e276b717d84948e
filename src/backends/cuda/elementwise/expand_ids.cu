#include "backends/cuda/elementwise/expand_ids.hpp"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {
namespace {

constexpr int kThreads = 128;

__global__ void expand_ids_kernel(const __grid_constant__ ExpandedIds expanded, FaultFlags* faults) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const unsigned row = blockIdx.x * kThreads + threadIdx.x;
  if (row >= expanded.tokens) return;
  if (const std::uint32_t found = expanded.write(row)) report(faults, found);
}

}  // namespace

void launch_expand_ids(const ExpandedIds& expanded, FaultFlags* faults, Stream stream) {
  launch(expand_ids_kernel, {dim3(ceil_div(expanded.tokens, kThreads)), kThreads}, stream, expanded, faults);
}

}  // namespace moiety::cuda
