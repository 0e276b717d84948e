// Not public. What the Python package tells the reader about a model that transformers has built.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace moiety::detail {

/// The routed experts of a family that has no row, or whose router stays transformers'.
struct ExpertsDescription {
  /// For each MoE layer, the names of its experts' tensors in the checkpoint, and their usual names within a block:
  /// "experts.3.gate_proj.qweight", or "experts.down_proj" for a stack.
  using Tensors = std::map<int, std::map<std::string, std::string>>;

  std::string family;
  std::string path;  ///< of the experts in transformers' model, with * for the layer: "model.layers.*.mlp.experts"
  /// The same for a model's other sets of experts, such as a second decoder's. Each has a description of its own.
  std::vector<std::string> other_paths;
  int layers = 0;
  int experts = 0;
  std::int64_t hidden = 0;
  std::int64_t width = 0;
  bool gated = true;
  bool biases = false;
  bool transposed = false;                ///< transformers holds the stacks as [E, in, out]
  std::optional<bool> stored_transposed;  ///< the files do; nothing if their shapes must tell
  bool interleaved = false;               ///< gate and up alternate, in the files and in transformers
  bool reordered = false;                 ///< they alternate in the files alone
  Tensors tensors;
};

void for_each_field(ExpertsDescription& description, auto visit) {
  visit("family", description.family);
  visit("path", description.path);
  visit("other_paths", description.other_paths);
  visit("layers", description.layers);
  visit("experts", description.experts);
  visit("hidden", description.hidden);
  visit("width", description.width);
  visit("gated", description.gated);
  visit("biases", description.biases);
  visit("transposed", description.transposed);
  visit("stored_transposed", description.stored_transposed);
  visit("interleaved", description.interleaved);
  visit("reordered", description.reordered);
  visit("tensors", description.tensors);
}

}  // namespace moiety::detail
