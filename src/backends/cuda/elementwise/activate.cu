#include "backends/cuda/elementwise/activate.hpp"
#include "backends/cuda/gemm/activation.cuh"
#include "backends/cuda/runtime/launch.cuh"
#include "core/strided.hpp"

namespace moiety::cuda {
namespace {

__global__ void activate_kernel(const float* values, std::int64_t pitch, bool gated, Strided activations, int width,
                                Activation activation) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const float* row = values + blockIdx.x * pitch;
  with_function(activation, [&](auto function) {
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
      activations.set_value(blockIdx.x, i, function(row[i]) * (gated ? clamp_up(activation, row[width + i]) : 1));
    }
  });
}

}  // namespace

void launch_activate(const TensorView& values, const TensorView& activations, const Activation& activation,
                     Stream stream) {
  const auto width = static_cast<int>(activations.shape[2]);
  launch(activate_kernel, {dim3(values.shape[0] * values.shape[1]), 256}, stream, static_cast<float*>(values.data),
         values.strides[1], values.shape[2] > width, Strided(activations.select(0, 0)), width, activation);
}

}  // namespace moiety::cuda
