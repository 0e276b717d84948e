#include "formats/adapter_config.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "formats/file.hpp"
#include "formats/limits.hpp"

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
constexpr Variant kModuleVariants[] = {{"use_dora", "DoRA"}, {"lora_bias", "A LoRA bias"}};

// The others, such as pissa, olora, corda, loftq and lora_ga, take their starting point out of the base weights.
constexpr std::string_view kPlainInits[] = {"gaussian", "eva", "orthogonal", "mica", "nora", "true", "false"};

Json read_lora_config(const std::filesystem::path& file) {
  require_folder(file.parent_path());
  if (!is_present(file) && is_present(file.parent_path() / "config.json")) {
    bad_file(file, "no such file: the folder holds a model, not an adapter");
  }
  Json root = read_json(file);
  const std::string type = Settings(root, file).string("peft_type", "LORA");
  if (type != "LORA" && type != "lora") unsupported(file, "peft_type {} is not supported; LORA is", in_quotes(type));
  return root;
}

void refuse_if_set(const Settings& settings, std::span<const Variant> variants) {
  for (const auto& [key, name] : variants) {
    // An empty object switches a variant on, with its defaults.
    if (settings[key].is_set() || settings[key].as<Json::Object>() != nullptr) {
      unsupported(settings.file(), "{} ({}) is not supported", name, key);
    }
  }
}

}  // namespace

AdapterConfig::AdapterConfig(const std::filesystem::path& folder)
    : file_(folder / "adapter_config.json"),
      root_(read_lora_config(file_)),
      settings_(root_, file_),
      ranks_(read_overridden(settings_.integer("r", 1, kMaxSize, kPeftDefault), "rank_pattern", true)),
      alphas_(read_overridden(settings_.number("lora_alpha", kPeftDefault), "alpha_pattern", false)),
      rslora_(settings_.flag("use_rslora")) {
  for (std::string& name : settings_.strings("target_parameters")) target_parameters_.insert(std::move(name));
}

AdapterConfig::Overridden AdapterConfig::read_overridden(double fallback, std::string_view key, bool is_rank) const {
  std::vector<std::string_view> patterns;
  std::vector<double> values;
  std::map<std::string_view, std::size_t> positions;  // as in Python, a repeated key keeps its place
  if (settings_[key].is_set()) {
    const auto* entries = settings_[key].as<Json::Object>();
    if (entries == nullptr) settings_.reject(key, "an object");
    for (const auto& [pattern, value] : *entries) {
      if (is_rank ? value.integer() < 1 || value.integer() > kMaxSize : !is_finite_number(value)) {
        bad_file(file_, "the value of {} in {} is not a {} number", in_quotes(pattern), key,
                 is_rank ? "positive whole" : "finite");
      }
      const auto [place, is_new] = positions.emplace(pattern, patterns.size());
      if (is_new) patterns.push_back(pattern);
      values.resize(patterns.size());
      values[place->second] = *value.number();
    }
  }
  return {fallback, std::move(values), PatternTable(patterns, key, file_)};
}

double AdapterConfig::Overridden::at(std::string_view name) {
  const std::optional<std::size_t> position = patterns.find(name);
  return position ? values[*position] : fallback;
}

RankAndScale AdapterConfig::rank_and_scale(std::string_view name) {
  const double rank = ranks_.at(name);
  return {static_cast<std::int64_t>(rank), alphas_.at(name) / (rslora_ ? std::sqrt(rank) : rank)};
}

bool AdapterConfig::targets_parameter(std::string_view name) const {
  while (!target_parameters_.contains(name)) {
    if (name.find('.') == name.npos) return false;
    name.remove_prefix(name.find('.') + 1);
  }
  return true;
}

std::optional<AdapterConfig::Version> AdapterConfig::peft_version() const {
  const auto* spelling = settings_["peft_version"].as<std::string>();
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
  refuse_if_set(settings_, kModuleVariants);
  const auto* init = settings_["init_lora_weights"].as<std::string>();
  if (init == nullptr) return;
  std::string lower = *init;
  for (char& letter : lower) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  if (std::ranges::count(kPlainInits, lower) > 0) return;
  unsupported(file_,
              "init_lora_weights {} is not supported: such an adapter is for changed base weights. PEFT can convert "
              "most to plain LoRA when saving (path_initial_model_for_weight_conversion)",
              in_quotes(*init));
}

}  // namespace moiety::formats
