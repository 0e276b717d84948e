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

const Json& text_config(const Json& config) {
  return is_object(member(config, "text_config")) ? member(config, "text_config") : config;
}

std::string model_type_of(const Json& config, const std::filesystem::path& file) {
  const Settings inner(text_config(config), file);
  return (inner.has("model_type") ? inner : Settings(config, file)).string("model_type");
}

[[noreturn]] void refuse_family(const Json& config, const std::filesystem::path& file) {
  std::string known;
  for (const Family& family : families()) {
    known += text("{}{}{}{}", known.empty() ? "" : ", ", family.name, family.alias.empty() ? "" : ", ", family.alias);
  }
  unsupported(file, "unknown model family {}; the known ones are {}. Python's moiety.load_model takes others too",
              in_quotes(model_type_of(config, file)), known);
}

// The family's own key for this setting, if the config has that.
std::string_view key_for(const Settings& config, const Family& family, std::string_view usual) {
  const auto* synonym = std::ranges::find(family.keys, usual, &Synonym::usual);
  return synonym != family.keys.end() && (config.has(synonym->own) || !config.has(usual)) ? synonym->own : usual;
}

int expert_count(const Settings& config, const Family& family) {
  std::optional<std::int64_t> count;
  for (const std::string_view usual : {"num_experts", "num_local_experts", "n_routed_experts"}) {
    const std::string_view key = key_for(config, family, usual);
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
    mark_every(1, config.integer(key_for(config, family, "first_k_dense_replace"), 0, kMaxSize, family.dense_layers));
  } else if (family.sparse == Sparse::kInterval) {
    const std::int64_t step = config.integer("moe_layer_interval", 1, kMaxSize, 1);
    const std::int64_t first = config.integer("moe_layer_start_index", 0, kMaxSize, 1);
    const std::int64_t last = config.integer("moe_layer_end_index", -1, kMaxSize, -1);
    for (std::int64_t layer = first; layer < layers; ++layer) {
      sparse[layer] = (layer + 1) % step == 0 && (last < 0 || layer <= last);
    }
  } else if (family.switch_key.empty() || config.flag(family.switch_key)) {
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

bool has_groups(const Settings& config, const FamilyRouter& family) {
  if (family.scoring == Scoring::kSqrtSoftplus) router_variant(config, "scoring_func", {"sqrtsoftplus"});
  if (family.grouping == Grouping::kNone) return false;
  router_variant(config, "scoring_func", {family.scoring == Scoring::kSigmoid ? "sigmoid" : "softmax"});
  if (family.grouping == Grouping::kAlways) return !router_variant(config, "topk_method", {"noaux_tc"}).empty();
  return router_variant(config, "topk_method", {"greedy", "group_limited_greedy"}) != "greedy";
}

RouterConfig router_config(const Settings& config, const Family& row, int experts) {
  const FamilyRouter& family = row.router;
  RouterConfig router{.scoring = family.scoring, .renormalize = family.normalize == Normalize::kAlways};
  if (family.normalize >= Normalize::kDefaultNo) {
    const std::string_view key = key_for(config, row, "norm_topk_prob");
    router.renormalize = !config.is_explicit_null(key) && config.flag(key, family.normalize == Normalize::kDefaultYes);
  }
  if (!family.floor_key.empty() && config.number(family.floor_key, 0) > 1e-6) {
    unsupported(config.file(), "a {} above 1e-6 is not supported", family.floor_key);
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
  if (!has_groups(config, family)) return router;
  const std::string_view groups_key = key_for(config, row, "n_group");
  router.groups = static_cast<int>(config.integer(groups_key, 1, experts, family.groups));
  if (experts % router.groups != 0) config.reject(groups_key, text("a divisor of the {} experts", experts));
  router.top_groups = static_cast<int>(config.integer("topk_group", 1, router.groups, family.top_groups));
  router.group_score = family.grouping == Grouping::kAlways ? GroupScore::kTopTwoSum : GroupScore::kMax;
  return router;
}

ActivationKind activation_kind(const Settings& config, const FamilyActivation& family) {
  const std::string name = family.key.empty() ? std::string(family.name) : config.string(family.key, family.name);
  std::string known;
  for (const auto& [spelling, kind] : kActivations) {
    if (name == spelling) return kind;
    known += text("{}{}", known.empty() ? "" : ", ", spelling);
  }
  unsupported(config.file(), "{} {} is not supported; the known ones are {}", family.key, in_quotes(name), known);
}

Activation activation_of(const Settings& config, const FamilyActivation& family) {
  Activation activation{.kind = activation_kind(config, family), .up_offset = family.up_offset};
  if (family.alpha != 0) activation.alpha = static_cast<float>(config.number("swiglu_alpha", family.alpha));
  if (family.limit != 0 && number_of(config["swiglu_limit"]) != std::numeric_limits<double>::infinity()) {
    activation.limit = static_cast<float>(config.number("swiglu_limit", family.limit));
    if (activation.limit <= 0) config.reject("swiglu_limit", "more than 0");
  }
  return activation;
}

int top_k_of(const Settings& config, const ModelSpec& model) {
  const FamilyRouter& family = model.family->router;
  const RouterConfig& router = model.config.router;
  const int least = family.scoring == Scoring::kSparseMixer ? 2 : 1;
  const int most = std::min(least == 2 ? 2 : kMaxTopK, model.experts / router.groups * router.top_groups);
  const std::string_view key = key_for(config, *model.family, "num_experts_per_tok");
  if (items_of(config[key]).empty()) return static_cast<int>(config.integer(key, least, most, family.top_k));
  // Hunyuan lists it for each layer.
  const std::vector<std::int64_t> each = config.integers(key);
  if (each[0] < least || each[0] > most || std::ranges::count(each, each[0]) != std::ssize(each)) {
    config.reject(key, text("the same whole number from {} to {} for every layer", least, most));
  }
  return static_cast<int>(each[0]);
}

ExpertsConfig experts_config(const Settings& config, const ModelSpec& model) {
  const Family& family = *model.family;
  const auto scaling = [&] {
    return static_cast<float>(config.number(key_for(config, family, "routed_scaling_factor"), family.router.scaling));
  };
  return {.top_k = top_k_of(config, model),
          .activation = activation_of(config, family.activation),
          .weight_on_input = family.router.weight_on_input,
          .routed_scaling_factor = family.router.scaling == 0 ? 1 : scaling()};
}

std::int64_t shared_width(const Settings& config, const Family& family) {
  if (family.shared.width_key.empty()) return 0;
  const std::int64_t width = config.integer(family.shared.width_key, 0, kMaxSize);
  if (family.shared.count == 0) return width;
  const std::string_view key = key_for(config, family, "n_shared_experts");
  return config.is_explicit_null(key) ? 0 : width * config.integer(key, 0, kMaxExperts, family.shared.count);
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

bool ModelSpec::holds(const LayerName& name) const {
  if (!is_moe(name.layer)) return false;
  if (!description) return is_block(name.block);
  // Granite's stacks were modules of the block itself before transformers 5.
  const bool is_granites = name.rest.starts_with("input_linear.") || name.rest.starts_with("output_linear.");
  return name.rest.starts_with("experts.") || (is_granites && name.block == family->block);
}

std::optional<std::string> ModelSpec::usual_name(std::string_view name) const {
  if (!description) return std::nullopt;
  const std::string_view own = peft_name(name);
  const std::string pattern = without_numbers(own);
  const auto lies_under = [&](const std::string& path) { return pattern.starts_with(path + "."); };
  if (std::ranges::any_of(description->other_paths, lies_under)) return "";
  const std::optional<LayerName> place = in_decoder(own);
  const std::string_view list = std::string_view(description->path).substr(0, description->path.find('*'));
  const auto is_elsewhere = [&](const std::string& path) { return !path.starts_with(list); };
  if (place && !own.starts_with(list) && std::ranges::any_of(description->other_paths, is_elsewhere)) {
    unsupported(file,
                "the model has several decoders, and the adapter's tensor {} names none of them. Load the one that it "
                "was trained on, saved alone",
                in_quotes(name));
  }
  if (!lies_under(description->path) || (place && holds(*place))) return std::nullopt;
  const std::size_t layer = description->path.find('*');
  const std::size_t digits = own.find('.', layer) - layer;
  return text("model.layers.{}.mlp.experts{}", own.substr(layer, digits),
              own.substr(description->path.size() - 1 + digits));
}

std::optional<MatrixShape> ModelSpec::shape_of(const Module& module) const {
  if (description && !module.is_routed()) return std::nullopt;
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

const Family* find_family(const Json& config, const std::filesystem::path& file) {
  const std::string model_type = model_type_of(config, file);
  std::string_view name = model_type;
  if (name.ends_with("_text")) name.remove_suffix(5);
  for (const Family& family : families()) {
    if (name == family.name || (name == family.alias && !name.empty())) return &family;
  }
  return nullptr;
}

std::shared_ptr<const Json> read_model_config(Folder& folder) {
  refuse_gguf(folder);
  if (folder.has("adapter_config.json")) {
    if (!folder.has("config.json"))
      bad_file(folder / "config.json", "no such file: the folder holds an adapter, not a model");
    unsupported(folder.path(),
                "it holds an adapter (adapter_config.json) beside the checkpoint. transformers would apply it, and "
                "nothing tells whether it is merged already. Give the checkpoint a folder of its own, where links will "
                "do, and load the adapter as an adapter if you want it");
  }
  return read_json(folder.open("config.json"));
}

ModelSpec read_common_spec(Folder& folder, const Json& config) {
  ModelSpec model{.file = folder / "config.json"};
  const Settings outer(config, model.file);
  const Settings inner(text_config(config), model.file);
  std::error_code ignored;
  model.names = {std::filesystem::absolute(folder.path(), ignored), std::filesystem::canonical(folder.path(), ignored)};
  if (const auto* name = string_of(outer["_name_or_path"])) model.names.emplace_back(*name);
  const std::string weights = outer.string("transformers_weights", "model.safetensors");
  if (weights != "model.safetensors" && weights != "model.safetensors.index.json") {
    unsupported(model.file, "transformers_weights {} is not supported; only model.safetensors or its index is read",
                in_quotes(weights));
  }
  const Settings& quantized = outer.has("quantization_config") ? outer : inner;
  model.quantization = read_quantization(quantized["quantization_config"], folder);
  if (declares_f16(outer) || declares_f16(inner)) model.quantized_dtype = DType::kF16;
  return model;
}

ModelSpec read_model_spec(const std::filesystem::path& folder) {
  Folder files(folder);
  return read_model_spec(files, *read_model_config(files));
}

ModelSpec read_model_spec(Folder& folder, const Json& root) {
  const Family* const row = find_family(root, folder / "config.json");
  if (row == nullptr) refuse_family(root, folder / "config.json");
  const Family& family = *row;
  ModelSpec model = read_common_spec(folder, root);
  model.family = row;
  Settings::Keys used;
  const Settings config(text_config(root), model.file, &used);
  const std::vector<bool> sparse = sparse_layers(config, family);
  model.layers = static_cast<int>(sparse.size());
  for (int layer = 0; layer < model.layers; ++layer) {
    if (sparse[layer]) model.moe_layers.push_back(layer);
  }
  model.prediction_layers = static_cast<int>(config.integer("num_nextn_predict_layers", 0, kMaxLayers, 0));
  model.experts = expert_count(config, family);
  model.hidden = config.integer("hidden_size", 1, kMaxSize);
  model.width = config.integer(family.width_key, 1, kMaxSize);
  model.shared_width = shared_width(config, family);
  model.latent = family.latent_key.empty() ? 0 : config.integer(family.latent_key, 0, kMaxSize, 0);
  model.dense_biases = !family.bias_key.empty() && config.flag(family.bias_key);
  const std::string_view bias_key = family.router.selection_bias_key;
  model.selection_bias = family.router.selection_bias && (bias_key.empty() || config.flag(bias_key, true));
  model.config.router = router_config(config, family, model.experts);
  model.config.experts = experts_config(config, model);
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
