// Builds a quantised projection on its device, an expert at a time and in parallel.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "formats/model/quantized/stored_matrix.hpp"
#include "moiety/quantize.hpp"

namespace moiety::formats {

/// Where a projection goes.
struct Destination {
  Device device;
  DType dtype;  // of activations and adapters
  int threads;
  std::vector<Tensor>& storage;  // gains the codes, the scales, any zero points, and the rest
};

/// The optional tensors of `Quantization`. Zero points and orders that turn out to be the default are dropped.
struct Extras {
  bool zeros = false;
  bool group_index = false;
  bool global_scale = false;
};

/// One expert's part of each tensor, contiguous and on the host. The extras start with their default values.
struct ExpertSlots {
  TensorView codes;
  TensorView scales;
  TensorView zeros;
  TensorView group_index;
  float* global_scale;
};

/// Several threads call `fill`, each for another expert. If calls throw, the error of the lowest expert is rethrown.
Projection assemble(const MatrixForm& form, std::int64_t experts, Extras extras, const Destination& to,
                    const std::function<void(std::int64_t expert, const ExpertSlots&)>& fill);

}  // namespace moiety::formats
