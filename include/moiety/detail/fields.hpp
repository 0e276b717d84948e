// Not public. The one list of the fields of each struct of options, settings or weights.
//
// `for_each_field(object, visit)` calls visit(name, field), or visit(name, field, rule), for each field. The Python
// binding, the range checks and the comparison among ranks all read these lists. The name is the one in messages, and
// the key in Python. CONTRIBUTING.md says how to add an option.
#pragma once

#include <limits>
#include <string>
#include <string_view>

#include "moiety/detail/names.hpp"
#include "moiety/layer.hpp"

namespace moiety::detail {

/// The values that a number may have, with both ends. An enumeration needs none, since its names bound it.
struct Bounds {
  double lowest = -std::numeric_limits<double>::infinity();
  double highest = std::numeric_limits<double>::infinity();
  std::string_view words;  ///< what a message says in place of the two ends
};

constexpr Bounds between(double lowest, double highest) { return {lowest, highest, {}}; }

inline constexpr double kLargestFloat = std::numeric_limits<float>::max();
inline constexpr Bounds kFinite{-kLargestFloat, kLargestFloat, "a finite number"};
inline constexpr Bounds kPositiveOrZero{0, kLargestFloat, "a positive number, or 0 for none"};
inline constexpr Bounds kPositiveOrInfinite{std::numeric_limits<float>::denorm_min(),
                                            std::numeric_limits<double>::infinity(),
                                            "a positive number, or infinity for none"};
inline constexpr int kMaxThreads = 1024;
inline constexpr int kMaxCapacity = 1 << 20;

/// The rule for a field that changes a layer's results or its messages. Making a layer over several ranks fails unless
/// all of them give it the same value.
struct Agreed {
  Bounds bounds = {};
};

/// The rule for a field that each rank sets for itself.
struct PerRank {
  Bounds bounds = {};
};

void for_each_field(Options& options, auto visit) {
  visit("backend", options.backend, PerRank{});
  visit("threads", options.threads, PerRank{between(0, kMaxThreads)});
  visit("max_adapters", options.max_adapters, Agreed{between(0, kMaxAdapters)});
  visit("max_rank", options.max_rank, Agreed{between(options.max_adapters > 0 ? 1 : 0, kMaxRank)});
  visit("after_gate_up", options.hooks.after_gate_up, PerRank{});
  visit("after_down", options.hooks.after_down, PerRank{});
  visit("adapters_as_hooks", options.adapters_as_hooks, PerRank{});
  visit("fp8_activations", options.fp8_activations, Agreed{});
  visit("max_sms", options.max_sms, PerRank{between(0, std::numeric_limits<int>::max())});
  visit("max_workspace_bytes", options.max_workspace_bytes, PerRank{});
  visit("adapter_group", options.adapter_group, PerRank{});
}

void for_each_field(ParallelOptions& options, auto visit) {
  visit("expert_group", options.expert_group, PerRank{});
  visit("tensor_group", options.tensor_group, PerRank{});
  visit("dispatcher", options.dispatcher, Agreed{});
  visit("placement", options.placement, PerRank{});  // the ranks compare a hash of it, once the default is filled in
  visit("capacity", options.capacity, Agreed{between(0, kMaxCapacity)});
  visit("peer_capacity", options.peer_capacity, Agreed{between(0, kMaxCapacity)});
  visit("payload", options.payload, Agreed{});
  visit("reduction", options.reduction, Agreed{});
  visit("overlap", options.overlap, Agreed{});
  visit("fully_sharded_adapters", options.fully_sharded_adapters, Agreed{});
}

void for_each_field(LayerOptions& options, auto visit) {
  for_each_field(options.parallel, visit);
  for_each_field(static_cast<Options&>(options), visit);
  visit("local_experts", options.local_experts, PerRank{});
  visit("shard", options.shard, PerRank{});
  visit("shared_shard", options.shared_shard, PerRank{});
}

void for_each_field(QuantizeOptions& options, auto visit) {
  visit("format", options.format);
  visit("group_size", options.group_size);
}

/// Its own fields have no rule, because the ranks compare the layer that they lead to.
void for_each_field(LoadOptions& options, auto visit) {
  for_each_field(static_cast<LayerOptions&>(options), visit);
  visit("device", options.device);
  visit("dtype", options.dtype);
  visit("no_combine", options.no_combine);
  visit("quantize", options.quantize);
}

void for_each_field(AdapterLayout& layout, auto visit) {
  visit("orientation", layout.orientation);
  visit("columns", layout.columns);
  visit("gate_up", layout.gate_up);
  visit("pair_order", layout.pair_order);
}

void for_each_field(Activation& activation, auto visit) {
  visit("activation.kind", activation.kind, Agreed{});
  visit("activation.alpha", activation.alpha, Agreed{kFinite});
  visit("activation.limit", activation.limit, Agreed{kPositiveOrInfinite});
  visit("activation.up_offset", activation.up_offset, Agreed{kFinite});
}

void for_each_field(ExpertsConfig& config, auto visit) {
  visit("top_k", config.top_k, Agreed{between(1, kMaxTopK)});
  for_each_field(config.activation, visit);
  visit("weight_on_input", config.weight_on_input, Agreed{});
  visit("routed_scaling_factor", config.routed_scaling_factor, Agreed{kFinite});
  visit("no_combine", config.no_combine, Agreed{});
}

void for_each_field(RouterConfig& config, auto visit) {
  visit("router.scoring", config.scoring, Agreed{});
  visit("router.renormalize", config.renormalize, Agreed{});
  visit("router.groups", config.groups, Agreed{between(1, kMaxExperts)});
  visit("router.top_groups", config.top_groups, Agreed{between(1, config.groups)});
  visit("router.group_score", config.group_score, Agreed{});
  visit("router.soft_cap", config.soft_cap, Agreed{kPositiveOrZero});
  visit("router.jitter", config.jitter, Agreed{kPositiveOrZero});
}

void for_each_field(LayerConfig& config, auto visit) {
  for_each_field(config.experts, visit);
  for_each_field(config.router, visit);
}

/// Its numbers only. Its tensors are listed with the other weights.
void for_each_field(Quantization& form, auto visit) {
  visit("format", form.format);
  visit("dtype", form.dtype);
  visit("inputs", form.in);
  visit("group_size", form.group_size);
  visit("block_rows", form.block_rows);
}

void for_each_projection(LayerWeights& weights, auto visit) {
  visit("routed.gate", weights.routed.gate);
  visit("routed.up", weights.routed.up);
  visit("routed.down", weights.routed.down);
  visit("shared.gate", weights.shared.gate);
  visit("shared.up", weights.shared.up);
  visit("shared.down", weights.shared.down);
  visit("latent_in", weights.latent_in);
  visit("latent_out", weights.latent_out);
}

void for_each_field(LayerWeights& weights, auto visit) {
  visit("router.weight", weights.router.weight);
  visit("router.bias", weights.router.bias);
  visit("router.selection_bias", weights.router.selection_bias);
  visit("router.shared_gate", weights.router.shared_gate);
  visit("router.expert_scale", weights.router.expert_scale);
  for_each_projection(weights, [&](const std::string& name, Projection& projection) {
    visit(name, projection.weight);
    visit(name + "_bias", projection.bias);
    visit(name + "_quantization", projection.quantization);
    visit(name + "_scales", projection.quantization.scales);
    visit(name + "_zeros", projection.quantization.zeros);
    visit(name + "_group_index", projection.quantization.group_index);
    visit(name + "_global_scale", projection.quantization.global_scale);
  });
}

}  // namespace moiety::detail
