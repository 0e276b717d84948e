// One layer's tensors where they lie in a checkpoint: found, checked against the config, and not yet copied.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "formats/model/layer_spec.hpp"
#include "formats/model/quantized/stored_matrix.hpp"
#include "formats/model/stored_model.hpp"

namespace moiety::formats {

/// Views into the files, with one entry for each expert that the layer holds. It has `weights` or
/// `quantized`, or neither if the block has no such matrix.
struct StoredProjection {
  std::vector<StoredView> weights;      // [out, in]
  std::vector<StoredView> biases;       // [out]; optional
  std::vector<StoredMatrix> quantized;  // all of one form

  /// "bf16", or "int4 in groups of 128, with f16 scales"
  std::string format() const {
    return quantized.empty() ? std::string(name_of(weights.front().dtype)) : describe(quantized.front().form);
  }
};

struct StoredLayer {
  std::array<StoredProjection, kTargets> targets;
  // The router's vectors, where the family has them.
  StoredView selection_bias;
  StoredView expert_scale;
  StoredView router_norm;
  StoredView input_norm;

  StoredProjection& operator[](Target target) { return targets[static_cast<std::size_t>(target)]; }
  const StoredProjection& operator[](Target target) const { return targets[static_cast<std::size_t>(target)]; }
};

/// Throws if a tensor of the block would not be applied.
StoredLayer find_layer(StoredModel& model, const LayerSpec& spec);

/// Gate's or up's part of a matrix or bias that holds both along its first axis.
template <class View>
View half_of(const View& both, Target target, bool interleaved) {
  const std::int64_t half = both.shape[0] / 2;
  const std::int64_t second = target == Target::kUp ? 1 : 0;
  return interleaved ? both.slice(0, second, half, 2) : both.slice(0, second * half, half);
}

}  // namespace moiety::formats
