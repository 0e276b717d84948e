#include "formats/peft/adapter_config.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "formats/io/file.hpp"
#include "formats/io/limits.hpp"
#include "formats/io/tensor_folder.hpp"

namespace moiety::formats {
namespace {

constexpr int kPeftDefault = 8;  // of both r and lora_alpha

struct Variant {
  std::string_view key;
  std::string_view name;
};

constexpr Variant kModelVariants[] = {
    {"alora_invocation_tokens", "Activated LoRA"},
    {"layer_replication", "Layer replication"},
    {"use_qalora", "QA-LoRA"},
    {"use_bdlora", "Block-diagonal LoRA"},
    {"arrow_config", "Arrow routing"},
    {"kasa_config", "KaSA"},
};
constexpr Variant kDora[] = {{"use_dora", "DoRA"}};
constexpr Variant kLoraBias[] = {{"lora_bias", "A LoRA bias"}};

constexpr std::string_view kPeftStem = "adapter_model";
constexpr std::string_view kMlxStem = "adapters";
constexpr std::string_view kMlxSection = "lora_parameters";

// The values of init_lora_weights that leave the base weights alone. The others, such as pissa, olora, corda, loftq and
// lora_ga, subtract the adapter's starting point from the base, so the adapter is wrong on the original checkpoint.
constexpr std::string_view kPlainInits[] = {"gaussian", "eva", "orthogonal", "mica", "nora", "true", "false"};

std::shared_ptr<const Json> read_lora_config(Folder& folder, const std::filesystem::path& file) {
  if (!folder.has("adapter_config.json") && folder.has("config.json")) {
    bad_file(file, "no such file: the folder holds a model, not an adapter");
  }
  std::shared_ptr<const Json> root = read_json(folder.open("adapter_config.json"));
  const std::string type = Settings(*root, file).string("peft_type", "LORA");
  if (type != "LORA" && type != "lora") unsupported(file, "peft_type {} is not supported; LORA is", in_quotes(type));
  const std::string mlx_type = Settings(*root, file).string("fine_tune_type", "lora");
  if (mlx_type != "lora" && mlx_type != "dora") {
    unsupported(file, "fine_tune_type {} is not supported; lora is", in_quotes(mlx_type));
  }
  return root;
}

// A converter from mlx-lm may keep the old keys or the old file, so its own file comes first.
std::string_view stem_in(const Folder& folder, const Settings& config) {
  const bool has_pefts = folder.has("adapter_model.safetensors") || TensorFolder::is_sharded(folder, kPeftStem);
  return !has_pefts && (config.has(kMlxSection) || folder.has("adapters.safetensors")) ? kMlxStem : kPeftStem;
}

void refuse_if_set(const Settings& settings, std::span<const Variant> variants) {
  for (const auto& [key, name] : variants) {
    // An empty object switches a variant on, with its defaults.
    if (is_set(settings[key]) || is_object(settings[key])) {
      unsupported(settings.file(), "{} ({}) is not supported", name, key);
    }
  }
}

AdapterLayout with_declared(AdapterLayout layout, const Settings& config) {
  constexpr std::string_view kKey = "moiety_layout";
  if (!config.has(kKey)) return layout;
  Settings::Keys known;
  const Settings declared(config[kKey], config.file(), &known);
  const auto read = [&]<class Choice>(std::optional<Choice>& option, std::string_view key, std::string_view first,
                                      std::string_view second) {
    if (!declared.has(key)) return;
    const std::string value = declared.string(key);
    if (value != first && value != second) declared.reject(key, text("{} or {}", first, second));
    option = option.value_or(static_cast<Choice>(value == second));
  };
  read(layout.orientation, "orientation", "standard", "swapped");
  read(layout.columns, "columns", "rank_major", "grouped_by_expert");
  read(layout.gate_up, "gate_up", "interleaved", "halves");
  read(layout.pair_order, "pair_order", "up_first", "down_first");
  const auto is_known = [&](const auto& it) { return known.contains(it.first); };
  if (!is_object(config[kKey]) || !std::ranges::all_of(members_of(config[kKey]), is_known)) {
    config.reject(kKey, "an object with orientation, columns, gate_up or pair_order");
  }
  return layout;
}

}  // namespace

AdapterConfig::AdapterConfig(Folder& folder, const AdapterLayout& asked)
    : file_(folder / "adapter_config.json"),
      root_(read_lora_config(folder, file_)),
      settings_(*root_, file_),
      stem_(stem_in(folder, settings_)),
      is_mlx_(stem_ == kMlxStem || (settings_.has(kMlxSection) && !settings_.has("lora_alpha"))),
      side_files_(read_side_files(folder)),
      ranks_(read_ranks()),
      alphas_(read_alphas()),
      rslora_(settings_.flag("use_rslora")),
      targets_(settings_),
      layout_(with_declared(asked, settings_)) {}

const std::string* AdapterConfig::base_model() const {
  const std::string* name = string_of(settings_["base_model_name_or_path"]);
  return name == nullptr && is_mlx_ ? string_of(settings_["model"]) : name;
}

bool AdapterConfig::uses_dora() const {
  return settings_.flag("use_dora") || settings_.string("fine_tune_type", "") == "dora";
}

void AdapterConfig::ask_for(std::string_view option, std::string_view values, std::string_view why) const {
  std::string flag(option);
  std::ranges::replace(flag, '_', '-');
  bad_file(
      file_,
      "the files do not tell their layout: {}. Set the option {} (--adapter-{}) to {}, or give it in this file under "
      "\"moiety_layout\"",
      why, option, flag, values);
}

// mlx-lm has one rank and one scale. Unsloth, when it trains with MLX, may add a table of each.
AdapterConfig::Overridden AdapterConfig::read_ranks() const {
  if (!is_mlx_) return read_overridden(settings_.integer("r", 1, kMaxSize, kPeftDefault), "rank_pattern", true);
  if (!is_object(settings_[kMlxSection])) settings_.reject(kMlxSection, "an object, as in every adapter of mlx-lm");
  const std::int64_t rank = settings_.section(kMlxSection).integer("rank", 1, kMaxSize);
  return read_overridden(rank, "unsloth_mlx_lora_module_ranks", true);
}

AdapterConfig::Overridden AdapterConfig::read_alphas() const {
  if (!is_mlx_) return read_overridden(settings_.number("lora_alpha", kPeftDefault), "alpha_pattern", false);
  const Settings section = settings_.section(kMlxSection);
  if (!section.has("scale")) section.reject("scale", "a number");
  return read_overridden(section.number("scale", 0), "unsloth_mlx_lora_module_scales", false);
}

AdapterConfig::Overridden AdapterConfig::read_overridden(double fallback, std::string_view key, bool is_rank) const {
  std::vector<std::string> patterns;
  std::vector<double> values;
  std::map<std::string_view, std::size_t> positions;  // as in Python, a repeated key keeps its place
  if (is_set(settings_[key])) {
    if (!is_object(settings_[key])) settings_.reject(key, "an object");
    for (const auto& [pattern, value] : members_of(settings_[key])) {
      if (is_rank ? integer_of(value) < 1 || integer_of(value) > kMaxSize : !is_finite_number(value)) {
        bad_file(file_, "the value of {} in {} is not a {} number", in_quotes(pattern), key,
                 is_rank ? "positive whole" : "finite");
      }
      const auto [place, is_new] = positions.emplace(pattern, patterns.size());
      if (is_new) patterns.push_back(without_torch_wrappers(pattern));
      values.resize(patterns.size());
      values[place->second] = *number_of(value);
    }
  }
  return {fallback, std::move(values), PatternTable({patterns.begin(), patterns.end()}, key, file_)};
}

double AdapterConfig::Overridden::at(std::span<const std::string> names) {
  std::size_t first = values.size();
  for (const std::string& name : names.first(values.empty() ? 0 : names.size())) {
    first = std::min(first, patterns.find(name).value_or(first));
  }
  return first < values.size() ? values[first] : fallback;
}

RankAndScale AdapterConfig::rank_and_scale(std::string_view name, const AdapterTensor& tensor, const ModelSpec* model) {
  const bool has_patterns = !ranks_.values.empty() || !alphas_.values.empty();
  std::vector<std::string> all = has_patterns ? respellings(name, model) : std::vector<std::string>(1);
  const bool is_translated = has_patterns && tensor.key != tensor.name;
  if (is_translated) all.insert(all.begin(), tensor.as_written(name));
  // A tensor that still has PEFT's prefix has the name that PEFT matched, so only that name is tried. Any other was
  // renamed by a converter, and the patterns may be for one of its other spellings.
  // A model that was compiled before PEFT wrapped it had _orig_mod in the names that PEFT matched.
  const std::size_t matched = is_translated && !all[0].starts_with("_orig_mod.") ? 2 : 1;
  const std::span names = std::span(all).first(peft_name(tensor.key) == tensor.key ? all.size() : matched);
  const double rank = ranks_.at(names);
  const double alpha = alphas_.at(names);
  // A wrong rank shows in the shapes, but nothing would show a wrong alpha.
  if (const double meant = alphas_.at(all); meant != alpha) {
    bad_file(file_,
             "alpha_pattern gives {} the alpha {} only under another prefix or block name, and {} under this one. Make "
             "the pattern agree with the name of tensor {}",
             in_quotes(name), meant, alpha, in_quotes(tensor.name));
  }
  return {static_cast<std::int64_t>(rank), scale_of(alpha, rank)};
}

double AdapterConfig::scale_of(double alpha, double rank) const {
  return is_mlx_ ? alpha : alpha / (rslora_ ? std::sqrt(rank) : rank);
}

RankAndScale AdapterConfig::plain_rank_and_scale() const {
  return {static_cast<std::int64_t>(ranks_.fallback), alphas_.fallback / ranks_.fallback};
}

bool AdapterConfig::has_zero_alpha() const {
  return alphas_.fallback == 0 || std::ranges::count(alphas_.values, 0) > 0;
}

std::optional<AdapterConfig::Version> AdapterConfig::peft_version() const {
  const auto* spelling = string_of(settings_["peft_version"]);
  if (spelling == nullptr) return std::nullopt;
  Version version{};
  const char* at = spelling->data();
  const char* const end = at + spelling->size();
  for (int& number : version) {
    at = std::from_chars(at, end, number).ptr;
    if (at != end && *at == '.') ++at;
  }
  return version == Version{} ? std::nullopt : std::optional(version);
}

void AdapterConfig::refuse_model_variants() const { refuse_if_set(settings_, kModelVariants); }

void AdapterConfig::refuse_module_variants() const {
  // NeMo Automodel leaves the experts plain under use_dora. A magnitude elsewhere in the block is refused by its name.
  if (!side_files_.by_automodel) refuse_if_set(settings_, kDora);
  refuse_if_set(settings_, kLoraBias);
  refuse_changed_base();
}

void AdapterConfig::refuse_changed_base() const {
  const auto* init = string_of(settings_["init_lora_weights"]);
  if (init == nullptr || std::ranges::count(kPlainInits, lower_case(*init)) > 0) return;
  unsupported(file_,
              "init_lora_weights {} is not supported: such an adapter is for changed base weights. PEFT can convert "
              "most to plain LoRA when saving (path_initial_model_for_weight_conversion)",
              in_quotes(*init));
}

}  // namespace moiety::formats
