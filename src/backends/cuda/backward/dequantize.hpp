#pragma once

#include "backends/cuda/backward/frozen_weights.hpp"

namespace moiety::cuda {

/// A plain copy of some experts' weights.
struct Dequantization {
  FrozenMatrices from;
  int first_expert;
  int experts;
  DType dtype;
  std::uint16_t* to;  // [experts, matrices, out, in rounded up to 8]
};

void launch_dequantize(const Dequantization& params, Stream stream);

}  // namespace moiety::cuda
