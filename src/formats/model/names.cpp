#include "formats/model/names.hpp"

#include <algorithm>
#include <charconv>
#include <span>

#include "core/text.hpp"

namespace moiety::formats {
namespace {

// What may stand before "layers.N" in the decoder, in any order: transformers', PEFT's and torch's wrappers.
constexpr std::string_view kWrappers[] = {"model", "language_model", "backbone", "base_model", "module", "_orig_mod"};
constexpr std::string_view kLayerLists[] = {"layers", "blocks"};
// A word in the name of a vision tower or of its projector: "vision_tower", "multi_modal_projector".
constexpr std::string_view kTowerWords[] = {"visual", "vision", "projector"};
constexpr std::string_view kSharedExperts[] = {"shared_expert", "shared_experts", "shared_mlp"};
// What hangs on the layer itself in a family without a module for the block.
constexpr std::string_view kBlockless[] = {"experts", "router"};

struct Spelling {
  std::string_view name;
  Module module;
};

constexpr Spelling kBlockModules[] = {
    {"gate.wg", {Target::kRouter}},
    {"gate", {Target::kRouter}},
    {"router.layer", {Target::kRouter}},
    {"router.linear", {Target::kRouter}},  // Unsloth's gpt-oss
    {"router.gate", {Target::kRouter}},    // prime-rl
    {"router.proj", {Target::kRouter}},
    {"router", {Target::kRouter}},
    {"shared_expert_gate", {Target::kSharedExpertGate}},
    {"fc1_latent_proj", {Target::kLatentIn}},
    {"fc2_latent_proj", {Target::kLatentOut}},
    {"input_linear", {Target::kGate, true}},
    {"output_linear", {Target::kDown}},
};

constexpr Spelling kExpertModules[] = {
    {"gate_up_proj", {Target::kGate, true}},
    {"gate_proj", {Target::kGate}},
    {"up_proj", {Target::kUp}},
    {"down_proj", {Target::kDown}},
    {"w1", {Target::kGate}},
    {"w3", {Target::kUp}},
    {"w2", {Target::kDown}},
};

constexpr Spelling kSharedModules[] = {
    {"gate_proj", {Target::kSharedGate}}, {"up_proj", {Target::kSharedUp}}, {"down_proj", {Target::kSharedDown}},
    {"w1", {Target::kSharedGate}},        {"w3", {Target::kSharedUp}},      {"w2", {Target::kSharedDown}},
};

bool is_one_of(std::string_view part, std::span<const std::string_view> parts) {
  return std::ranges::find(parts, part) != parts.end();
}

// Removes the first part of a dotted name, and returns it.
std::string_view take_part(std::string_view& name) {
  const std::string_view part = name.substr(0, name.find('.'));
  name.remove_prefix(std::min(part.size() + 1, name.size()));
  return part;
}

std::string_view take_unwrapped_part(std::string_view& name) {
  std::string_view part = take_part(name);
  while (is_one_of(part, kWrappers)) part = take_part(name);
  return part;
}

// A parameter of the experts module has its leaf after an underscore: "gate_up_proj_bias".
std::optional<ModuleName> match(std::string_view name, std::span<const Spelling> spellings, bool is_parameter = false) {
  for (const Spelling& spelling : spellings) {
    if (!name.starts_with(spelling.name)) continue;
    const std::string_view tail = name.substr(spelling.name.size());
    if (tail.empty()) return ModuleName{spelling.module, tail};
    if (tail[0] == '.' || (is_parameter && tail[0] == '_')) return ModuleName{spelling.module, tail.substr(1)};
  }
  return std::nullopt;
}

}  // namespace

std::optional<int> as_number(std::string_view part) {
  int number = -1;
  const char* end = part.data() + part.size();
  if (std::from_chars(part.data(), end, number).ptr != end || number < 0) return std::nullopt;
  return number;
}

std::string joined(std::initializer_list<std::string_view> parts) {
  std::string name;
  for (const std::string_view part : parts) name.append(name.empty() || part.empty() ? "" : ".").append(part);
  return name;
}

std::optional<LayerName> in_decoder(std::string_view name) {
  const char* const start = name.data();
  const std::string_view list = take_unwrapped_part(name);
  const std::optional<int> layer = as_number(take_part(name));
  if (!is_one_of(list, kLayerLists) || !layer) return std::nullopt;
  const std::string_view block = is_one_of(name.substr(0, name.find('.')), kBlockless) ? "" : take_part(name);
  return LayerName{{start, list.data() + list.size()}, *layer, block, name};
}

bool in_other_tower(std::string_view name) {
  const std::string_view top = take_unwrapped_part(name);
  return top == "mtp" || std::ranges::any_of(kTowerWords, [&](auto word) { return contains(top, word); });
}

bool is_in_prediction_layers(std::string_view name, int layers) {
  const std::optional<LayerName> place = in_decoder(name);
  return place ? place->layer >= layers : take_unwrapped_part(name) == "mtp";
}

bool has_moe_part(std::string_view name) {
  // Granite's shared MLP lies beside the block, and its matrices have the names of the experts' stacks.
  if (const std::optional<LayerName> place = in_decoder(name); place && place->block == "shared_mlp") return false;
  while (!name.empty()) {
    const std::string_view part = take_part(name);
    if (part == "experts" || is_one_of(part, kSharedExperts) || match(part, kBlockModules)) return true;
  }
  return false;
}

std::string_view peft_name(std::string_view name) {
  constexpr std::string_view kPrefix = "base_model.model.";
  for (std::string_view rest = name; !rest.empty();) {
    if (rest.starts_with(kPrefix)) {
      name = rest = rest.substr(kPrefix.size());
    } else if (!is_one_of(take_part(rest), kWrappers)) {
      break;
    }
  }
  return name;
}

std::string without_adapter_name(std::string_view name) {
  constexpr std::string_view kDefault = ".default";
  std::string result(name);
  const std::size_t at = result.find(kDefault, result.find(".lora_"));
  return at == result.npos ? result : result.erase(at, kDefault.size());
}

std::string lower_case(std::string_view name) {
  std::string lower(name);
  for (char& letter : lower) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return lower;
}

std::string without_numbers(std::string_view name) {
  std::string result;
  while (!name.empty()) {
    const std::string_view part = take_part(name);
    result.append(result.empty() ? "" : ".").append(as_number(part) ? "*" : part);
  }
  return result;
}

std::string describe(const Module& module) {
  const std::string_view name = module.with_up ? "gate_up" : name_of(module.target);
  return module.expert == kAllExperts ? std::string(name) : text("{} of expert {}", name, module.expert);
}

std::optional<ModuleName> parse_module(std::string_view rest) {
  std::string_view inner = rest;
  const std::string_view owner = take_part(inner);
  if (is_one_of(owner, kSharedExperts)) return match(inner, kSharedModules);
  if (owner != "experts") return match(rest, kBlockModules);
  std::string_view in_expert = inner;
  const std::optional<int> expert = as_number(take_part(in_expert));
  if (!expert) return match(inner, kExpertModules, true);
  std::optional<ModuleName> name = match(in_expert, kExpertModules);
  if (name) name->module.expert = *expert;
  return name;
}

}  // namespace moiety::formats
