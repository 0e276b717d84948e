// Not public. The names of each enumeration's values, in their order. Messages, the command and Python all use these.
#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

#include "moiety/adapter.hpp"
#include "moiety/config.hpp"
#include "moiety/error.hpp"
#include "moiety/parallel.hpp"

namespace moiety::detail {

constexpr auto names(auto... each) { return std::array{std::string_view(each)...}; }

constexpr auto names_of(DeviceKind) { return names("cpu", "cuda"); }
constexpr auto names_of(DType) { return names("f32", "f16", "bf16", "i32", "i64", "u8", "f8_e4m3", "f8_e8m0"); }
constexpr auto names_of(WeightFormat) { return names("plain", "int4", "int8", "fp8", "fp4"); }
constexpr auto names_of(ActivationKind) { return names("silu", "gelu", "gelu_tanh", "relu2"); }
constexpr auto names_of(Scoring) {
  return names("softmax", "top_k_softmax", "sigmoid", "plain", "sparse_mixer", "sqrt_softplus");
}
constexpr auto names_of(GroupScore) { return names("max", "top_two_sum"); }
constexpr auto names_of(Payload) { return names("plain", "fp8", "nvfp4"); }
constexpr auto names_of(Reduction) { return names("all_reduce", "reduce_scatter", "none"); }
constexpr auto names_of(Overlap) { return names("none", "single_batch", "two_batch"); }
constexpr auto names_of(AdapterLayout::Orientation) { return names("standard", "swapped"); }
constexpr auto names_of(AdapterLayout::Columns) { return names("rank_major", "grouped_by_expert"); }
constexpr auto names_of(AdapterLayout::GateUp) { return names("interleaved", "halves"); }
constexpr auto names_of(AdapterLayout::PairOrder) { return names("up_first", "down_first"); }
constexpr auto names_of(Target) {
  return names("gate", "up", "down", "shared_gate", "shared_up", "shared_down", "router", "shared_expert_gate",
               "latent_in", "latent_out");
}

template <class Enum>
inline constexpr auto kNames = names_of(Enum{});
template <class Enum>
inline constexpr auto kLast = static_cast<Enum>(kNames<Enum>.size() - 1);

template <class Enum>
std::string_view enum_name(Enum value) {
  return kNames<Enum>.at(static_cast<std::size_t>(value));
}

/// Throws for an unknown name. The message calls the argument `field`, and lists the names.
template <class Enum>
Enum parse_enum(std::string_view field, std::string_view name) {
  std::string known;
  for (std::size_t index = 0; index < kNames<Enum>.size(); ++index) {
    if (kNames<Enum>[index] == name) return static_cast<Enum>(index);
    known.append(index > 0 ? ", " : "").append(kNames<Enum>[index]);
  }
  throw Error(ErrorCode::kInvalidArgument,
              std::string(field) + ": expected one of " + known + ", got '" + std::string(name) + "'");
}

}  // namespace moiety::detail
