#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/runtime/launch.cuh"
#include "core/score_gradient.hpp"

namespace moiety {
namespace cuda {
namespace {

constexpr int kWarps = 4;

struct WarpTeam {
  using Real = float;
  static constexpr int kStep = kWarpSize;
  int first;

  __device__ static float sum(float value) { return warp_sum(value); }
  __device__ static float max(float value) { return warp_max(value); }
};

__global__ void score_gradient_kernel(const __grid_constant__ ScoreGradient work) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const std::int64_t token = std::int64_t{blockIdx.x} * kWarps + warp_index();
  if (token < work.tokens) work.write(token, WarpTeam{lane_index()});
}

}  // namespace
}  // namespace cuda

void run_on_gpu(const ScoreGradient& work, Device device, Stream stream) {
  const cuda::DeviceGuard guard(device.index);
  cuda::launch(cuda::score_gradient_kernel, {dim3(ceil_div(work.tokens, cuda::kWarps)), cuda::kWarps * cuda::kWarpSize},
               stream, work);
}

}  // namespace moiety
