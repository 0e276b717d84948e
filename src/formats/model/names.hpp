// From a tensor's name to its role. Checkpoints and adapters are matched by layer and role, never by name.
#pragma once

#include <compare>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "moiety/adapter.hpp"

namespace moiety::formats {

/// "model.layers.3.mlp.experts.0.up_proj.weight" has the path "model.layers", layer 3, block "mlp" and rest
/// "experts.0.up_proj.weight". The block is empty where the experts and the router hang on the layer itself.
struct LayerName {
  std::string_view path;
  int layer = 0;
  std::string_view block;
  std::string_view rest;
};

/// Nothing unless `part` is a whole number from 0 up.
std::optional<int> as_number(std::string_view part);
/// With a dot between those that are not empty.
std::string joined(std::initializer_list<std::string_view> parts);
/// Nothing unless the name lies in a layer of the text decoder.
std::optional<LayerName> in_decoder(std::string_view name);
/// Whether it lies in a part that is known not to be that decoder: a vision tower, say, or multi-token prediction.
bool in_other_tower(std::string_view name);
/// Whether it belongs to multi-token prediction, in a model of so many ordinary layers.
bool is_in_prediction_layers(std::string_view name, int layers);
/// Whether one of its parts is a module that only MoE blocks have.
bool has_moe_part(std::string_view name);
/// The name as PEFT matched it: without "base_model.model.", and without the wrappers of torch that stand before that.
std::string_view peft_name(std::string_view name);
/// Without the ".default" that a raw state dict has after "lora_A".
std::string without_adapter_name(std::string_view name);
inline bool contains(std::string_view name, std::string_view part) { return name.find(part) != name.npos; }
std::string lower_case(std::string_view name);
/// The name with "*" for each part that is a number.
std::string without_numbers(std::string_view name);

inline constexpr int kAllExperts = -1;

/// One matrix of the block, or a stack of them.
struct Module {
  Target target = Target::kGate;
  bool with_up = false;      // the target is kGate, and the matrix holds up too
  int expert = kAllExperts;  // also for a matrix outside the routed experts

  bool is_routed() const { return target <= Target::kDown; }
  /// Whether it holds all routed experts in one tensor.
  bool is_stack() const { return is_routed() && expert == kAllExperts; }
  auto operator<=>(const Module&) const = default;
};

/// "up of expert 3", "gate_up" or "router".
std::string describe(const Module& module);

/// "experts.0.up_proj.weight" has the leaf "weight", and "experts.down_proj_bias" the leaf "bias".
struct ModuleName {
  Module module;
  std::string_view leaf;
};

/// Reads a `LayerName::rest`.
std::optional<ModuleName> parse_module(std::string_view rest);

}  // namespace moiety::formats
