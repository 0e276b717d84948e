// Pairs each lora_A of one MoE block with its lora_B, and finds the matrix that the pair adapts.
//
// Most names say that outright. PEFT's "fused" pairs do not: each adapts a parameter that holds all experts, and is
// named only by how deeply it is wrapped, as "experts" or "experts.base_layer". Their shapes and the config must then
// tell.
#pragma once

#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "formats/model/model_spec.hpp"
#include "formats/peft/adapter_config.hpp"

namespace moiety::formats {

/// What the caller should know of an adapter that loads.
using Notes = std::set<std::string>;

/// "<path>.lora_A.weight"
struct FactorName {
  std::string_view path;
  bool is_b = false;
};
std::optional<FactorName> as_factor(std::string_view name);

/// One lora_A with its lora_B, both of a float type and of the rank that the config gives.
struct Update {
  Module module;
  /// Fused: A is [E r, a] and B is [b, E r]. Otherwise each is one matrix, or a stack of E or 1 of them.
  bool fused = false;
  std::string name;  // as the config's patterns see it
  const AdapterTensor* a = nullptr;
  const AdapterTensor* b = nullptr;
  std::int64_t rank = 0;
  double scale = 0;
};

bool is_by_ktransformers(const AdapterTensor& tensor);

/// Throws if a tensor would not be applied. The model is optional.
std::vector<Update> pair_factors(std::span<const AdapterTensor* const> tensors, AdapterConfig& config,
                                 const ModelSpec* model);

/// Says that the tensor does not fit the model, and why.
[[noreturn]] void for_another_model(const AdapterTensor& tensor, std::string_view why);

}  // namespace moiety::formats
