// One layer's tensors where they lie in a checkpoint: found, checked against the config, and not yet copied.
#pragma once

#include <array>
#include <map>
#include <string_view>
#include <vector>

#include "formats/io/tensor_folder.hpp"
#include "formats/model/layer_spec.hpp"
#include "formats/model/quantized/stored_matrix.hpp"

namespace moiety::formats {

inline constexpr std::string_view kModelStem = "model";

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
  StoredView selection_bias;

  StoredProjection& operator[](Target target) { return targets[static_cast<std::size_t>(target)]; }
  const StoredProjection& operator[](Target target) const { return targets[static_cast<std::size_t>(target)]; }
};

/// The names in each MoE block, by layer. It opens no shard.
std::map<int, std::vector<std::string_view>> block_names(const TensorFolder& folder, const ModelSpec& model);

/// `names` are the block's. Throws if one of them would not be applied.
StoredLayer find_layer(TensorFolder& folder, std::span<const std::string_view> names, const LayerSpec& spec);

/// Gate's or up's part of a matrix or bias that holds both along its first axis.
template <class View>
View half_of(const View& both, Target target, bool interleaved) {
  const std::int64_t half = both.shape[0] / 2;
  const std::int64_t second = target == Target::kUp ? 1 : 0;
  return interleaved ? both.slice(0, second, half, 2) : both.slice(0, second * half, half);
}

}  // namespace moiety::formats
