#include "formats/peft/adapter_targets.hpp"

#include <algorithm>

#include "formats/peft/adapter_tensor.hpp"

namespace moiety::formats {
namespace {

constexpr std::string_view kLayerPaths[] = {"model.layers",
                                            "model.language_model.layers",
                                            "language_model.model.layers",
                                            "language_model.layers",
                                            "backbone.layers",
                                            "layers",
                                            "base_model.model.model.layers",
                                            "_orig_mod.model.layers",
                                            "module.model.layers"};

// The names under which a config may target a matrix: its own in other families, and those of the wider matrices that
// SGLang, vLLM and Megatron pack it into.
std::vector<std::string_view> other_names(std::string_view own, bool gated) {
  if (own == "gate_up_proj" || own == "input_linear" || (!gated && (own == "up_proj" || own == "w1"))) {
    return {"gate_up_proj", "gate_proj", "up_proj", "w1", "w3", "linear_fc1"};
  }
  if (own == "gate_proj" || own == "w1") return {"gate_proj", "w1", "gate_up_proj", "linear_fc1"};
  if (own == "up_proj" || own == "w3") return {"up_proj", "w3", "gate_up_proj", "linear_fc1"};
  if (own == "down_proj" || own == "w2" || own == "output_linear") return {"down_proj", "w2", "linear_fc2"};
  if (own == "gate" || own == "router") return {"gate", "router"};
  if (own == "q_proj" || own == "k_proj" || own == "v_proj") return {"qkv_proj", "linear_qkv"};
  if (own == "q_a_proj" || own == "kv_a_proj_with_mqa") return {"fused_qkv_a_proj_with_mqa"};
  if (own == "o_proj") return {"linear_proj"};
  if (own == "lm_head") return {"unembed_tokens", "output_layer"};
  return {};
}

bool has_tail(const ConfigTargets::Names& names, std::string_view name) {
  while (!names.contains(name)) {
    if (name.find('.') == name.npos) return false;
    name.remove_prefix(name.find('.') + 1);
  }
  return true;
}

std::optional<Module> routed_module(std::string_view name) {
  const std::optional<LayerName> place = in_decoder(name);
  if (place && place->rest == "experts") return Module{};
  const std::optional<ModuleName> parsed = place ? parse_module(place->rest) : std::nullopt;
  return parsed && parsed->module.is_routed() ? std::optional(parsed->module) : std::nullopt;
}

// The other names that a config may use for the same matrix. A stack of experts may be targeted as each of them, and
// the reverse.
std::vector<std::string> renamings(std::string_view name, const ModelSpec* model) {
  const std::size_t last = name.rfind('.') + 1;
  std::vector<std::string> owners{std::string(name.substr(0, last))};
  std::vector<std::string> names{std::string(name)};
  const std::optional<Module> routed = routed_module(name);
  if (routed) {
    const std::string experts = text("{}experts", name.substr(0, name.size() - in_decoder(name)->rest.size()));
    owners = {text("{}.{}.", experts, std::max(routed->expert, 0)), experts + "."};
    names.push_back(experts);
  }
  const bool gated = model != nullptr && model->family->gated;
  // SGLang calls the one projection of an ungated expert gate_proj.
  const std::string_view own = !gated && routed && routed->target == Target::kGate ? "up_proj" : name.substr(last);
  for (const std::string& owner : owners) {
    for (const std::string_view other : other_names(own, gated)) names.push_back(text("{}{}", owner, other));
  }
  return names;
}

}  // namespace

std::vector<std::string> respellings(std::string_view name, const ModelSpec* model, bool any_prefix) {
  std::vector<std::string> names{std::string(name)};
  const std::optional<LayerName> place = in_decoder(name);
  if (!place || place->rest.empty()) return names;
  std::vector<std::string_view> blocks{place->block};
  if (model != nullptr && model->is_block(place->block) && model->is_block("mlp") && model->family->block != "mlp") {
    blocks.push_back(place->block == "mlp" ? model->family->block : "mlp");
  }
  std::vector<std::string_view> paths{place->path};
  if (any_prefix) paths.insert(paths.end(), std::begin(kLayerPaths), std::end(kLayerPaths));
  for (const std::string_view path : paths) {
    for (const std::string_view block : blocks) {
      if (path == place->path && block == place->block) continue;
      names.push_back(joined({path, std::to_string(place->layer), block, place->rest}));
    }
  }
  return names;
}

ConfigTargets::Modules::Modules(const Settings& config, std::string_view key) {
  const auto* pattern = string_of(config[key]);
  if (pattern == nullptr) {
    for (const std::string& name : config.strings(key)) names.insert(without_torch_wrappers(name));
  } else if (!pattern->empty()) {
    const std::string plain = without_torch_wrappers(*pattern);
    expression.emplace(std::vector<std::string_view>{plain}, key, config.file(), PatternTable::kWholeName);
  }
}

bool ConfigTargets::Modules::matches(std::string_view name) {
  return expression ? expression->find(name).has_value() : has_tail(names, name);
}

ConfigTargets::ConfigTargets(const Settings& config)
    : modules_(config, "target_modules"), excluded_(config, "exclude_modules") {
  for (const std::string& name : config.strings("target_parameters")) parameters_.insert(without_torch_wrappers(name));
  if (const std::optional<std::int64_t> only = integer_of(config["layers_to_transform"])) {
    layers_.insert(*only);
  } else {
    for (const std::int64_t layer : config.integers("layers_to_transform")) layers_.insert(layer);
  }
  const auto* shorthand = string_of(config["target_modules"]);
  for (const std::string_view word : {"all-linear", "all"}) {
    is_all_linear_ |= modules_.names.contains(word) || (shorthand != nullptr && lower_case(*shorthand) == word);
  }
  is_stated_ = is_set(config["target_modules"]) || !parameters_.empty();
}

bool ConfigTargets::has_parameter(std::string_view name) const { return has_tail(parameters_, name); }

bool ConfigTargets::excludes(std::string_view name) { return !has_parameter(name) && excluded_.matches(name); }

bool ConfigTargets::selects(std::string_view name) {
  if (!parameters_.empty() && (has_parameter(text("{}.weight", name)) ||
                               (has_parameter(name) && (routed_module(name) || contains(name, ".experts."))))) {
    return true;
  }
  if (is_stated_ && !is_all_linear_ && !modules_.matches(name)) return false;
  // layers_to_transform narrows neither a regular expression nor a name that is given in full.
  if (layers_.empty() || (modules_.expression && !is_all_linear_) || modules_.names.contains(name)) return true;
  const std::optional<LayerName> place = in_decoder(name);
  return !place || layers_.contains(place->layer);
}

std::optional<std::string> ConfigTargets::selected_as(std::string_view name, const ModelSpec* model, bool any_prefix) {
  if (excludes(name)) return std::nullopt;
  if (selects(name)) return std::string(name);
  for (const std::string& respelled : respellings(name, model, any_prefix)) {
    for (const std::string& renamed : renamings(respelled, model)) {
      if (selects(renamed)) return renamed;
    }
  }
  return std::nullopt;
}

}  // namespace moiety::formats
