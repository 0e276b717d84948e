// The activations and their derivatives, in double precision.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "backends/reference/select_experts.hpp"

namespace moiety::reference {

inline double activate(const Activation& activation, double value) {
  const double v = std::min<double>(value, activation.limit);
  switch (activation.kind) {
    case ActivationKind::kSilu:
      return v * sigmoid(activation.alpha * v);
    case ActivationKind::kGelu:
      return v / 2 * (1 + std::erf(v / std::numbers::sqrt2));
    case ActivationKind::kGeluTanh:
      return v / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v)));
    case ActivationKind::kRelu2:
      break;
  }
  return v < 0 ? 0 : v * v;
}

inline double activate(const Activation& activation, double gate, double up) {
  return activate(activation, gate) *
         (std::clamp<double>(up, -activation.limit, activation.limit) + activation.up_offset);
}

/// The derivative of the activation below its limit.
inline double slope(const Activation& activation, double value) {
  const double v = std::min<double>(value, activation.limit);
  switch (activation.kind) {
    case ActivationKind::kSilu:
      return sigmoid(activation.alpha * v) * (1 + activation.alpha * v * sigmoid(-activation.alpha * v));
    case ActivationKind::kGelu:
      return (1 + std::erf(v / std::numbers::sqrt2)) / 2 + v * std::exp(-v * v / 2) / std::sqrt(2 * std::numbers::pi);
    case ActivationKind::kGeluTanh: {
      const double factor = std::sqrt(2 / std::numbers::pi);
      const double tanh = std::tanh(factor * (v + 0.044715 * v * v * v));
      return (1 + tanh) / 2 + v / 2 * (1 - tanh * tanh) * factor * (1 + 3 * 0.044715 * v * v);
    }
    case ActivationKind::kRelu2:
      break;
  }
  return v < 0 ? 0 : 2 * v;
}

}  // namespace moiety::reference
