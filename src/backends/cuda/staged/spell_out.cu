#include "backends/cuda/runtime/launch.cuh"
#include "backends/cuda/staged/spell_out.hpp"

namespace moiety::cuda {
namespace {

constexpr int kThreads = 128;

__global__ void spell_out_kernel(const __grid_constant__ Spelling spelling, FaultFlags* faults) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const unsigned row = blockIdx.x * kThreads + threadIdx.x;
  if (row >= spelling.tokens) return;
  if (const std::uint32_t found = spelling.write(row)) report(faults, found);
}

}  // namespace

void launch_spell_out(const Spelling& spelling, FaultFlags* faults, Stream stream) {
  launch(spell_out_kernel, {dim3(ceil_div(spelling.tokens, kThreads)), kThreads}, stream, spelling, faults);
}

}  // namespace moiety::cuda
