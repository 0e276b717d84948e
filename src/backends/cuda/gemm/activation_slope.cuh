// The derivatives of the activation functions.
#pragma once

#include "backends/cuda/gemm/activation.cuh"

namespace moiety::cuda {

/// A function's value and its derivative.
struct Slope {
  float value;
  float derivative;
};

/// Of v * sigmoid(2 z), where `dz` is z's derivative.
__device__ __forceinline__ Slope slope_times_sigmoid(float v, float z, float dz) {
  const float sigmoid = fmaf(0.5F, arch::fast_tanh(z), 0.5F);
  const float value = v * sigmoid;
  return {value, fmaf(2 * dz * value, 1 - sigmoid, sigmoid)};
}

/// Calls use(the slope of a gate or of an ungated value, the slope of an up), so that the switch stays outside its
/// loop.
template <class Use>
__device__ __forceinline__ void with_slopes(const Activation& activation, Use use) {
  if (is_plain_silu(activation)) {
    return use([](float v) { return slope_times_sigmoid(v, 0.5F * v, 0.5F); }, [](float up) { return Slope{up, 1}; });
  }
  const auto use_clamped = [&](auto slope_of) {
    const float limit = activation.limit;
    use(
        [=](float v) {
          const Slope slope = slope_of(arch::minimum(v, limit));
          return Slope{slope.value, v > limit ? 0 : slope.derivative};
        },
        [&](float up) {
          return Slope{clamp_up(activation, up), fabsf(up) > limit ? 0.0F : 1.0F};
        });
  };
  switch (activation.kind) {
    case ActivationKind::kSilu:
      return use_clamped([dz = 0.5F * activation.alpha](float v) { return slope_times_sigmoid(v, dz * v, dz); });
    case ActivationKind::kGeluTanh:
      return use_clamped([](float v) {
        return slope_times_sigmoid(v, v * fmaf(v * v, kGeluCubic, kGeluLinear),
                                   fmaf(v * v, 3 * kGeluCubic, kGeluLinear));
      });
    case ActivationKind::kGelu:
      return use_clamped([](float v) {
        const float below = fmaf(0.5F, erff(v * 0.7071067812F), 0.5F);
        return Slope{v * below, fmaf(v * 0.3989422804F, __expf(-0.5F * v * v), below)};
      });
    case ActivationKind::kRelu2:
      return use_clamped([](float v) { return Slope{v * arch::maximum(v, 0), 2 * arch::maximum(v, 0)}; });
  }
}

}  // namespace moiety::cuda
