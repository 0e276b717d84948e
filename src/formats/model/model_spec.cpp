#include "formats/model/model_spec.hpp"

#include <algorithm>
#include <limits>
#include <map>

#include "formats/io/file.hpp"
#include "formats/io/limits.hpp"
#include "formats/io/settings.hpp"

namespace moiety::formats {
namespace {

constexpr std::pair<std::string_view, ActivationKind> kActivations[] = {
    {"silu", ActivationKind::kSilu},          {"swish", ActivationKind::kSilu},
    {"gelu", ActivationKind::kGelu},          {"gelu_python", ActivationKind::kGelu},
    {"gelu_new", ActivationKind::kGeluTanh},  {"gelu_pytorch_tanh", ActivationKind::kGeluTanh},
    {"gelu_fast", ActivationKind::kGeluTanh}, {"relu2", ActivationKind::kRelu2},
};

// `outer` is the whole config, and `inner` its text_config or the same.
const Family& family_of(const Settings& outer, const Settings& inner) {
  const std::string model_type = (inner.has("model_type") ? inner : outer).string("model_type");
  std::string_view name = model_type;
  if (name.ends_with("_text")) name.remove_suffix(5);
  std::string known;
  for (const Family& family : families()) {
    if (name == family.name || (name == family.alias && !name.empty())) return family;
    known += text("{}{}{}{}", known.empty() ? "" : ", ", family.name, family.alias.empty() ? "" : ", ", family.alias);
  }
  unsupported(outer.file(), "unknown model family {}; the known ones are {}", in_quotes(model_type), known);
}

int expert_count(const Settings& config) {
  std::optional<std::int64_t> count;
  for (const std::string_view key : {"num_experts", "num_local_experts", "n_routed_experts"}) {
    if (!config.has(key)) continue;
    const std::int64_t value = config.integer(key, 1, kMaxExperts);
    if (count && *count != value) config.reject(key, text("{}, as another key counts the experts", *count));
    count = value;
  }
  if (!count) bad_file(config.file(), "it has none of 'num_experts', 'num_local_experts' and 'n_routed_experts'");
  return static_cast<int>(*count);
}

std::vector<bool> listed_layers(const Settings& config) {
  std::vector<bool> sparse;
  const std::string_view key = config.has("layer_types") ? "layer_types" : "layers_block_type";
  if (config.has(key) || !config.has("hybrid_override_pattern")) {
    for (const std::string& kind : config.strings(key)) sparse.push_back(kind == "moe");
  } else {
    for (const char kind : config.string("hybrid_override_pattern")) sparse.push_back(kind == 'E');
  }
  if (sparse.empty() || sparse.size() > kMaxLayers) config.reject(key, text("the kinds of 1 to {} layers", kMaxLayers));
  return sparse;
}

// For each layer, whether it has an MoE block.
std::vector<bool> sparse_layers(const Settings& config, const Family& family) {
  if (family.sparse == Sparse::kListed) return listed_layers(config);
  const std::int64_t layers = config.integer("num_hidden_layers", 1, kMaxLayers);
  std::vector<bool> sparse(layers, false);
  const auto mark_every = [&](std::int64_t step, std::int64_t first) {
    for (std::int64_t layer = first; layer < layers; layer += step) sparse[layer] = true;
  };
  const auto mark_listed = [&](std::string_view key, bool value) {
    for (const std::int64_t layer : config.integers(key)) {
      if (layer >= 0 && layer < layers) sparse[layer] = value;
    }
  };
  if (family.sparse == Sparse::kStep) {
    const std::int64_t step = config.integer("decoder_sparse_step", 1, kMaxSize, 1);
    mark_every(step, step - 1);
    mark_listed("mlp_only_layers", false);
  } else if (family.sparse == Sparse::kInterleaved && config.has("moe_layers")) {
    mark_listed("moe_layers", true);
  } else if (family.sparse == Sparse::kInterleaved) {
    const std::int64_t step = config.integer("interleave_moe_layer_step", 1, kMaxSize, 1);
    mark_every(step, step - 1);
  } else if (family.sparse == Sparse::kByMlpType && config.has("mlp_layer_types")) {
    const std::vector<std::string> kinds = config.strings("mlp_layer_types");
    if (std::ssize(kinds) < layers) config.reject("mlp_layer_types", text("the kinds of {} layers", layers));
    for (std::int64_t layer = 0; layer < layers; ++layer) sparse[layer] = kinds[layer] == "sparse";
  } else if (family.sparse == Sparse::kAfterDense || family.sparse == Sparse::kByMlpType) {
    mark_every(1, config.integer("first_k_dense_replace", 0, kMaxSize, family.dense_layers));
  } else {
    mark_every(1, 0);
  }
  return sparse;
}

// DeepSeek's own code picks its router by keys such as scoring_func. A family has one router here, so a value that asks
// for another is refused. The first of `known` is the default.
std::string router_variant(const Settings& config, std::string_view key,
                           std::initializer_list<std::string_view> known) {
  std::string value = config.string(key, *known.begin());
  if (std::ranges::count(known, value) == 0) {
    unsupported(config.file(), "{} {} is not supported for this family", key, in_quotes(value));
  }
  return value;
}

bool has_groups(const Settings& config, Grouping grouping) {
  if (grouping == Grouping::kNone) return false;
  router_variant(config, "scoring_func", {grouping == Grouping::kAlways ? "sigmoid" : "softmax"});
  if (grouping == Grouping::kAlways) return !router_variant(config, "topk_method", {"noaux_tc"}).empty();
  return router_variant(config, "topk_method", {"greedy", "group_limited_greedy"}) != "greedy";
}

RouterConfig router_config(const Settings& config, const FamilyRouter& family, int experts) {
  RouterConfig router{.scoring = family.scoring, .renormalize = family.normalize == Normalize::kAlways};
  if (family.normalize >= Normalize::kDefaultNo && !config.is_explicit_null("norm_topk_prob")) {
    router.renormalize = config.flag("norm_topk_prob", family.normalize == Normalize::kDefaultYes);
  }
  // transformers ignores the key, but auto_map says that the checkpoint comes with DeepSeek's code, which obeys it.
  if (family.grouping == Grouping::kByMethod && config.has("auto_map") && config.flag("norm_topk_prob")) {
    unsupported(config.file(),
                "norm_topk_prob is not supported for this family: the checkpoint's own code (auto_map) obeys it and "
                "transformers does not. Set it to false for transformers' result");
  }
  if (family.scoring == Scoring::kSparseMixer) {
    router.jitter = static_cast<float>(config.number("router_jitter_noise", 0.01));
    if (router.jitter < 0) config.reject("router_jitter_noise", "0 or more");
  }
  if (!has_groups(config, family.grouping)) return router;
  router.groups = static_cast<int>(config.integer("n_group", 1, experts, family.groups));
  if (experts % router.groups != 0) config.reject("n_group", text("a divisor of the {} experts", experts));
  router.top_groups = static_cast<int>(config.integer("topk_group", 1, router.groups, family.top_groups));
  router.group_score = family.grouping == Grouping::kAlways ? GroupScore::kTopTwoSum : GroupScore::kMax;
  return router;
}

Activation activation_of(const Settings& config, const Family& family) {
  if (family.activation_key.empty()) {
    const bool unlimited = number_of(config["swiglu_limit"]) == std::numeric_limits<double>::infinity();
    Activation clamped{.alpha = static_cast<float>(config.number("swiglu_alpha", 1.702)), .up_offset = 1};
    if (!unlimited) clamped.limit = static_cast<float>(config.number("swiglu_limit", 7));
    if (clamped.limit <= 0) config.reject("swiglu_limit", "more than 0");
    return clamped;
  }
  const std::string name = config.string(family.activation_key, family.activation);
  std::string known;
  for (const auto& [spelling, kind] : kActivations) {
    if (name == spelling) return {.kind = kind};
    known += text("{}{}", known.empty() ? "" : ", ", spelling);
  }
  unsupported(config.file(), "{} {} is not supported; the known ones are {}", family.activation_key, in_quotes(name),
              known);
}

ExpertsConfig experts_config(const Settings& config, const ModelSpec& model) {
  const FamilyRouter& family = model.family->router;
  const RouterConfig& router = model.config.router;
  const int most = std::min(kMaxTopK, model.experts / router.groups * router.top_groups);
  const bool always_two = family.scoring == Scoring::kSparseMixer;
  return {.top_k = static_cast<int>(config.integer("num_experts_per_tok", always_two ? 2 : 1,
                                                   always_two ? std::min(most, 2) : most, family.top_k)),
          .activation = activation_of(config, *model.family),
          .weight_on_input = family.weight_on_input,
          .routed_scaling_factor =
              family.scaling == 0 ? 1 : static_cast<float>(config.number("routed_scaling_factor", family.scaling))};
}

std::int64_t shared_width(const Settings& config, const FamilyShared& family) {
  if (family.width_key.empty()) return 0;
  const std::int64_t width = config.integer(family.width_key, 0, kMaxSize);
  if (family.count == 0) return width;
  if (config.is_explicit_null("n_shared_experts")) return 0;
  return width * config.integer("n_shared_experts", 0, kMaxExperts, family.count);
}

bool declares_f16(const Settings& config) {
  const auto* dtype = string_of(config[config.has("dtype") ? "dtype" : "torch_dtype"]);
  return dtype != nullptr && *dtype == "float16";
}

// per_layer_config can give a layer its own value of any key, or skip parts of it. All MoE layers share one spec here,
// so this refuses an MoE layer that skips a part, or that overrides one of the keys that were `used`.
void refuse_overrides(const Settings& config, const Settings::Keys& used, const ModelSpec& model) {
  if (!is_set(config["per_layer_config"])) return;
  const Json& layers = config["per_layer_config"];
  if (!is_object(layers)) config.reject("per_layer_config", "an object");
  const auto shown = [](const Json& value) {
    return number_of(value) ? text("{}", *number_of(value)) : json_text(value);
  };
  std::map<std::string_view, std::string> usual;
  for (const std::string& key : used) usual.emplace(key, shown(config[key]));
  for (const auto& [number, overrides] : members_of(layers)) {
    const std::optional<int> layer = as_number(number);
    if (!layer || !is_object(overrides)) config.reject("per_layer_config", "an object for each layer's number");
    if (!model.is_moe(*layer)) continue;
    for (const auto& [key, value] : members_of(overrides)) {
      if (key == "skip" ? !is_set(value) : !usual.contains(key) || usual.at(key) == shown(value)) continue;
      unsupported(config.file(), "per_layer_config gives the MoE layer {} its own {}, which is not supported", *layer,
                  in_quotes(key));
    }
  }
}

}  // namespace

bool ModelSpec::is_moe(int layer) const { return std::ranges::binary_search(moe_layers, layer); }

std::optional<MatrixShape> ModelSpec::shape_of(const Module& module) const {
  const std::int64_t outer = latent > 0 ? latent : hidden;
  const std::int64_t gate = family->gated ? 1 : 0;
  const MatrixShape shapes[kTargets] = {
      {gate * width * (module.with_up ? 2 : 1), outer},  // in the order of `Target`
      {width, outer},
      {outer, width},
      {gate * shared_width, hidden},
      {shared_width, hidden},
      {hidden, shared_width},
      {experts, hidden},
      {family->shared.gated && shared_width > 0 ? 1 : 0, hidden},
      {latent, hidden},
      {hidden, latent},
  };
  const MatrixShape shape = shapes[static_cast<int>(module.target)];
  if (shape.out == 0 || shape.in == 0 || module.expert >= experts) return std::nullopt;
  return shape;
}

void ModelSpec::require_moe(int layer) const {
  if (is_moe(layer)) return;
  fail(ErrorCode::kInvalidArgument, "{}: layer {} {}; {}", file.string(), layer,
       layer >= 0 && layer < layers ? "has no MoE block" : text("is not one of the model's {} layers", layers),
       moe_layers.empty() ? "no layer has an MoE block" : "the MoE layers are " + ranges_text(moe_layers));
}

ModelSpec read_model_spec(const std::filesystem::path& folder) {
  Folder files(folder);
  return read_model_spec(files);
}

ModelSpec read_model_spec(Folder& folder) {
  ModelSpec model{.file = folder / "config.json"};
  refuse_gguf(folder);
  if (folder.has("adapter_config.json")) {
    if (!folder.has("config.json")) bad_file(model.file, "no such file: the folder holds an adapter, not a model");
    unsupported(folder.path(),
                "it holds an adapter (adapter_config.json) beside the checkpoint. transformers would apply it, and "
                "nothing tells whether it is merged already. Give the checkpoint a folder of its own, where links will "
                "do, and load the adapter as an adapter if you want it");
  }
  const std::shared_ptr<const Json> root = read_json(folder.open("config.json"));
  const Settings outer(*root, model.file);
  Settings::Keys used;
  const Settings config(is_object(outer["text_config"]) ? outer["text_config"] : *root, model.file, &used);
  std::error_code ignored;
  model.names = {std::filesystem::absolute(folder.path(), ignored), std::filesystem::canonical(folder.path(), ignored)};
  if (const auto* name = string_of(outer["_name_or_path"])) model.names.emplace_back(*name);
  const Family& family = family_of(outer, config);
  model.family = &family;
  const std::string weights = outer.string("transformers_weights", "model.safetensors");
  if (weights != "model.safetensors" && weights != "model.safetensors.index.json") {
    unsupported(model.file, "transformers_weights {} is not supported; only model.safetensors or its index is read",
                in_quotes(weights));
  }

  const std::vector<bool> sparse = sparse_layers(config, family);
  model.layers = static_cast<int>(sparse.size());
  for (int layer = 0; layer < model.layers; ++layer) {
    if (sparse[layer]) model.moe_layers.push_back(layer);
  }
  model.prediction_layers = static_cast<int>(config.integer("num_nextn_predict_layers", 0, kMaxLayers, 0));
  model.experts = expert_count(config);
  model.hidden = config.integer("hidden_size", 1, kMaxSize);
  model.width = config.integer(family.width_key, 1, kMaxSize);
  model.shared_width = shared_width(config, family.shared);
  model.latent = family.latent_key.empty() ? 0 : config.integer(family.latent_key, 0, kMaxSize, 0);
  model.dense_biases = !family.bias_key.empty() && config.flag(family.bias_key);
  model.config.router = router_config(config, family.router, model.experts);
  model.config.experts = experts_config(config, model);
  const Settings& quantized = outer.has("quantization_config") ? outer : config;
  model.quantization = read_quantization(quantized["quantization_config"], folder);
  if (declares_f16(outer) || declares_f16(config)) model.quantized_dtype = DType::kF16;
  refuse_overrides(config, Settings::Keys(used), model);
  return model;
}

std::string ranges_text(std::span<const int> numbers) {
  std::string result;
  for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    result += text("{}{}", first > 0 ? ", " : "", numbers[first]) + (last > first ? text("-{}", numbers[last]) : "");
  }
  return result;
}

}  // namespace moiety::formats
