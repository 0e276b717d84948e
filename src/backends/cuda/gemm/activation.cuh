// The activation functions. Every kernel uses these, so that all give the same bits.
#pragma once

#include "backends/cuda/arch/sm80.cuh"
#include "moiety/config.hpp"

namespace moiety::cuda {

/// GELU's approximation is v * sigmoid(2 z), where z is this polynomial of v.
inline constexpr float kGeluLinear = 0.7978845608F;
inline constexpr float kGeluCubic = 0.0356774081F;

/// v * sigmoid(2 z), as v / 2 * (1 + tanh(z)): one special-function instruction in place of two.
__device__ __forceinline__ float times_sigmoid(float v, float z) {
  return fmaf(0.5F * v, arch::fast_tanh(z), 0.5F * v);
}

__device__ __forceinline__ float plain_swiglu(float gate, float up) { return times_sigmoid(gate, 0.5F * gate) * up; }

__device__ __forceinline__ bool is_plain_silu(const Activation& activation) {
  return activation.kind == ActivationKind::kSilu && activation.alpha == 1 && activation.limit == INFINITY &&
         activation.up_offset == 0;
}

/// Calls `use` with the function of a gate, or of an ungated value, so that the switch stays outside its loop.
template <class Use>
__device__ __forceinline__ void with_function(const Activation& activation, Use use) {
  const auto use_clamped = [&](auto function) {
    use([=, limit = activation.limit](float v) { return function(arch::minimum(v, limit)); });
  };
  switch (activation.kind) {
    case ActivationKind::kSilu:
      return use_clamped([half_alpha = 0.5F * activation.alpha](float v) { return times_sigmoid(v, half_alpha * v); });
    case ActivationKind::kGeluTanh:
      return use_clamped([](float v) { return times_sigmoid(v, v * fmaf(v * v, kGeluCubic, kGeluLinear)); });
    case ActivationKind::kGelu:
      return use_clamped([](float v) { return fmaf(0.5F * v, erff(v * 0.7071067812F), 0.5F * v); });
    case ActivationKind::kRelu2:
      return use_clamped([](float v) { return v * arch::maximum(v, 0); });
  }
}

__device__ __forceinline__ float clamp_up(const Activation& activation, float up) {
  return arch::maximum(arch::minimum(up, activation.limit), -activation.limit) + activation.up_offset;
}

}  // namespace moiety::cuda
