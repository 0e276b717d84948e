// What config.json says about a model's MoE blocks.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/io/file.hpp"
#include "formats/io/json.hpp"
#include "formats/model/families.hpp"
#include "formats/model/names.hpp"
#include "formats/model/quantized/schemes.hpp"
#include "moiety/detail/description.hpp"

namespace moiety::formats {

struct MatrixShape {
  std::int64_t out = 0;
  std::int64_t in = 0;
};

struct ModelSpec {
  std::filesystem::path file;
  std::vector<std::filesystem::path> names;  // what an adapter may call it: its folder's paths, and _name_or_path
  const Family* family = nullptr;
  /// Null for a family with a row. It keeps `family` alive, and has no `tensors`.
  std::shared_ptr<const detail::ExpertsDescription> description;
  LayerConfig config;
  int layers = 0;
  int prediction_layers = 0;  // for multi-token prediction; their numbers follow the others'
  std::vector<int> moe_layers;
  int experts = 0;
  std::int64_t hidden = 0;
  std::int64_t width = 0;
  std::int64_t shared_width = 0;  // 0 for no shared expert
  std::int64_t latent = 0;        // 0 for no latent projections
  bool dense_biases = false;      // on the shared expert and the latent projections
  bool selection_bias = false;
  QuantizationSpec quantization;
  DType quantized_dtype = DType::kBF16;  // of the activations of quantised experts

  bool is_moe(int layer) const;
  /// Whether an MoE block of this family can have this name. Other frameworks call it "mlp" in every family.
  bool is_block(std::string_view block) const {
    return block == family->block || (block == "mlp" && !family->block.empty());
  }
  /// Whether a tensor of this name lies in what moiety runs.
  bool holds(const LayerName& name) const;
  /// For a name under experts that were described, and that `holds` would not know by it, one that it does. An empty
  /// name if those are another set of experts, and nothing for any other name.
  std::optional<std::string> usual_name(std::string_view name) const;
  /// Nothing if the block has no such matrix. It is one expert's, with both halves for gate and up together.
  std::optional<MatrixShape> shape_of(const Module& module) const;
  /// How many experts have this matrix: E or 1.
  int count_of(Target target) const { return Module{target}.is_routed() ? experts : 1; }
  /// Throws, and names the MoE layers, unless `layer` is one.
  void require_moe(int layer) const;
};

/// The row for the `config` of a folder, or null.
const Family* find_family(const Json& config, const std::filesystem::path& file);
/// What no family changes: the model's names and its quantisation. Throws if no family could be loaded from the folder.
ModelSpec read_common_spec(Folder& folder, const Json& config);
/// All of it. Throws for a family without a row.
ModelSpec read_model_spec(Folder& folder, const Json& root);
/// Reads config.json. Throws if the folder holds an adapter.
std::shared_ptr<const Json> read_model_config(Folder& folder);
ModelSpec read_model_spec(const std::filesystem::path& folder);

/// "0-3, 5", of sorted numbers.
std::string ranges_text(std::span<const int> numbers);

}  // namespace moiety::formats
