#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "formats/inspect/report.hpp"
#include "formats/model/stored_layer.hpp"

namespace moiety::formats {
namespace {

Json routing_report(const LayerConfig& config) {
  constexpr std::string_view kScorings[] = {"softmax", "topk_softmax", "sigmoid",
                                            "plain",   "sparse_mixer", "sqrt_softplus"};
  return {{"scoring", kScorings[static_cast<int>(config.router.scoring)]},
          {"renormalize", config.router.renormalize},
          {"groups", config.router.groups},
          {"top_groups", config.router.top_groups},
          {"scaling_factor", static_cast<double>(config.experts.routed_scaling_factor)},
          {"weight_on_input", config.experts.weight_on_input}};
}

std::string_view activation_name(const Activation& activation) {
  constexpr std::string_view kKinds[] = {"silu", "gelu", "gelu_tanh", "relu2"};
  return activation.up_offset != 0 || std::isfinite(activation.limit) ? "clamped_swiglu"
                                                                      : kKinds[static_cast<int>(activation.kind)];
}

// What the weight files show. A partial download has only some of them.
struct Survey {
  std::set<std::string> missing_files;
  std::size_t bytes = 0;
  std::size_t moe_bytes = 0;
  std::size_t layer_bytes = 0;
  Json weights;
  std::vector<int> loadable_layers;
  Json::array_t refused;
};

Survey survey(StoredModel& stored) {
  const ModelSpec& model = stored.spec();
  const Folder& folder = stored.folder();
  TensorFolder& tensors = stored.tensors();
  Survey found;
  for (const auto& [name, shard] : tensors.index()) {
    if (tensors.open_shards().contains(shard) || (!found.missing_files.contains(shard) && folder.has(shard))) {
      found.bytes += tensors.at(name).bytes;
    } else {
      found.missing_files.insert(shard);
    }
  }
  for (const int layer : model.moe_layers) {
    std::size_t bytes = 0;
    bool whole = true;
    for (const auto& [name, role] : stored.block(layer)) {
      const bool missing = found.missing_files.contains(tensors.index().find(name)->second);
      whole &= !missing;
      bytes += missing ? 0 : tensors.at(name).bytes;
    }
    found.moe_bytes += bytes;
    found.layer_bytes = std::max(found.layer_bytes, bytes);
    if (!whole) continue;
    try {
      found.weights = find_layer(stored, layer_spec(model, layer))[Target::kDown].format();
      found.loadable_layers.push_back(layer);
    } catch (const Error& error) {
      found.refused.emplace_back(Json{{"layer", layer}, {"reason", error.what()}});
    }
  }
  return found;
}

}  // namespace

Report model_report(StoredModel& stored) {
  const ModelSpec& model = stored.spec();
  const Survey found = survey(stored);
  return printed({
      {"kind", "model"},
      {"folder", stored.folder().path().string()},
      {"family", model.family->name},
      {"layers", model.layers},
      {"moe_layers", model.moe_layers},
      {"hidden_size", model.hidden},
      {"experts", model.experts},
      {"top_k", model.config.experts.top_k},
      {"expert_width", model.width},
      {"shared_width", model.shared_width},
      {"latent_size", model.latent},
      {"gated", model.family->gated},
      {"activation", activation_name(model.config.experts.activation)},
      {"routing", routing_report(model.config)},
      {"format", model.quantization.method.empty() ? found.weights : Json(model.quantization.method)},
      {"weights", found.weights},
      {"bytes", found.bytes},
      {"moe_bytes", found.moe_bytes},
      {"layer_bytes", found.layer_bytes},
      {"loadable_layers", found.loadable_layers},
      {"missing_files", found.missing_files},
      {"refused", found.refused},
  });
}

}  // namespace moiety::formats
