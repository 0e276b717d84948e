#include "formats/peft/writer.hpp"

#include <algorithm>
#include <set>

#include "formats/model/names.hpp"

namespace moiety::formats {
namespace {

using Version = AdapterConfig::Version;

// PEFT changed the orientation of fused factors in 0.19.0, and again in 0.19.1.
enum Era { kUpTo018, kAt0190, kFrom0191 };

bool swaps(int era, Parameter parameter) {
  if (era == kFrom0191) return parameter == Parameter::kInOut;
  if (era == kAt0190) return parameter != Parameter::kInOut;
  return parameter == Parameter::kOutIn;
}

// PEFT saves every key that it has. Version 0.17 records no version, and 0.18 added ensure_weight_tying.
bool is_by_peft_017(const AdapterConfig& config) {
  const Settings& keys = config.settings();
  return !config.peft_version() && keys.mentions("qalora_group_size") && !keys.mentions("ensure_weight_tying");
}

// The first and the last era in which the adapter could have been trained.
std::pair<Era, Era> eras_of(const AdapterConfig& config, Version version) {
  const Settings& keys = config.settings();
  // An adapter that is trained further keeps its first version, but gains the keys of the later one.
  if (version <= Version{0, 18, 1}) return {kUpTo018, keys.mentions("use_bdlora") ? kFrom0191 : kUpTo018};
  if (version == Version{0, 19, 0}) return {kAt0190, keys.mentions("velora_config") ? kFrom0191 : kAt0190};
  // The development builds that led to each of these two releases span its change.
  if (version < Version{0, 19, 0}) return {kUpTo018, kFrom0191};
  const bool before_release =
      version == Version{0, 19, 1} && keys.string("peft_version").find("dev") != std::string::npos;
  return {before_release ? kAt0190 : kFrom0191, kFrom0191};
}

bool has_full_name(const AdapterConfig& config) {
  return std::ranges::any_of(config.targets().parameters(), [](const std::string& name) { return !!in_decoder(name); });
}

}  // namespace

bool is_by_peft(const AdapterConfig& config) {
  return config.peft_version() || config.settings().mentions("layers_to_transform");
}

bool has_unsloth_mark(const AdapterConfig& config) {
  return is_set(config.settings().section("auto_mapping")["unsloth_fixed"]);
}

// Megatron-Bridge lists every parameter by its full name, and leaves out keys that PEFT always writes.
bool may_be_by_megatron(const AdapterConfig& config) { return !is_by_peft(config) && has_full_name(config); }

std::optional<bool> writer_swaps(const AdapterConfig& config, const FamilyFused& family) {
  if (config.side_files().swapped) return config.side_files().swapped;
  // Unsloth lays these families' experts out anew, which changes what PEFT does with them.
  if (has_unsloth_mark(config) && family.in_transformers4 == Parameter::kInOut && !family.interleaved) return {};
  if (is_by_peft_017(config)) return swaps(kUpTo018, family.in_transformers4);
  if (!config.peft_version()) return {};
  // From 0.18 on PEFT runs on transformers 4 and 5, and does not record which.
  std::set<bool> answers;
  const auto [first, last] = eras_of(config, *config.peft_version());
  for (int era = first; era <= last; ++era) {
    answers.insert({swaps(era, family.in_transformers4), swaps(era, family.in_transformers5)});
  }
  return answers.size() == 1 ? std::optional(*answers.begin()) : std::nullopt;
}

// PEFT wraps the parameters of quantised experts in alphabetical order, so down comes first. It finds them only if the
// config gives their full names. Before PEFT 0.19, Axolotl supplied those itself, so the config need not show them.
bool may_wrap_down_first(const AdapterConfig& config) {
  return is_by_peft(config) && (has_full_name(config) || config.peft_version() < Version{0, 19, 0});
}

}  // namespace moiety::formats
