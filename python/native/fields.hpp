// The names under which the fields of moiety's structs cross to and from Python, in dictionaries.
#pragma once

#include <nanobind/stl/string_view.h>

#include <string_view>
#include <type_traits>

#include "moiety/layer.hpp"
#include "views.hpp"

namespace moiety::python {

/// How a call treats one of its tensors.
struct Role {
  enum Ids { kNoIds, kAdapterIds, kSegments, kExpertIds, kLocalExperts, kSlabCounts };
  int trailing = -1;  // its axes after those of the tokens; -1 if it has no entry for each token
  bool written = false;
  Ids ids = kNoIds;
};

void for_each_field(ExpertsConfig& config, auto visit) {
  visit("top_k", config.top_k);
  visit("kind", config.activation.kind);
  visit("alpha", config.activation.alpha);
  visit("limit", config.activation.limit);
  visit("up_offset", config.activation.up_offset);
  visit("weight_on_input", config.weight_on_input);
  visit("routed_scaling_factor", config.routed_scaling_factor);
  visit("no_combine", config.no_combine);
}

void for_each_field(RouterConfig& config, auto visit) {
  visit("scoring", config.scoring);
  visit("renormalize", config.renormalize);
  visit("groups", config.groups);
  visit("top_groups", config.top_groups);
  visit("group_score", config.group_score);
  visit("soft_cap", config.soft_cap);
  visit("jitter", config.jitter);
}

void for_each_projection(LayerWeights& weights, auto visit) {
  const auto experts = [&](const std::string& name, ExpertWeights& tensors) {
    visit(name + ".gate", tensors.gate);
    visit(name + ".up", tensors.up);
    visit(name + ".down", tensors.down);
  };
  experts("routed", weights.routed);
  experts("shared", weights.shared);
  visit(std::string("latent_in"), weights.latent_in);
  visit(std::string("latent_out"), weights.latent_out);
}

void for_each_field(LayerWeights& weights, auto visit) {
  visit("router.weight", weights.router.weight);
  visit("router.bias", weights.router.bias);
  visit("router.selection_bias", weights.router.selection_bias);
  visit("router.shared_gate", weights.router.shared_gate);
  for_each_projection(weights, [&](const std::string& name, Projection& tensors) {
    visit(name, tensors.weight);
    visit(name + "_bias", tensors.bias);
    visit(name + "_scales", tensors.quantization.scales);
    visit(name + "_zeros", tensors.quantization.zeros);
    visit(name + "_group_index", tensors.quantization.group_index);
    visit(name + "_global_scale", tensors.quantization.global_scale);
  });
}

/// Its numbers. Its tensors are among those of the weights.
void for_each_field(Quantization& form, auto visit) {
  visit("format", form.format);
  visit("dtype", form.dtype);
  visit("inputs", form.in);
  visit("group_size", form.group_size);
  visit("block_rows", form.block_rows);
}

void for_each_field(AdapterChoice& choice, auto visit) {
  visit("adapter_ids", choice.ids, Role{.trailing = 0, .ids = Role::kAdapterIds});
  visit("seg_indptr", choice.seg_indptr, Role{.ids = Role::kSegments});
  visit("req_to_lora", choice.req_to_lora, Role{.ids = Role::kAdapterIds});
  visit("adapter_enabled", choice.enabled, Role{});
  visit("adapter_ranks", choice.ranks, Role{});
}

void for_each_field(Routing& routing, auto visit) {
  visit("expert_ids", routing.ids, Role{.trailing = 1, .ids = Role::kExpertIds});
  visit("expert_weights", routing.weights, Role{.trailing = 1});
}

void for_each_field(Batch& batch, auto visit) {
  visit("input", batch.input, Role{.trailing = 1});
  visit("output", batch.output, Role{.trailing = 1, .written = true});
  for_each_field(batch.adapters, visit);
  for_each_field(batch.routing, visit);
  visit("expert_map", batch.expert_map, Role{.ids = Role::kLocalExperts});
  visit("shared_weights", batch.shared_weights, Role{.trailing = 0});
  visit("input_scales", batch.input_scales, Role{.trailing = 1});
  visit("slab_counts", batch.slab_counts, Role{.ids = Role::kSlabCounts});
}

void for_each_field(LayerBatch& batch, auto visit) {
  visit("input", batch.input, Role{.trailing = 1});
  visit("output", batch.output, Role{.trailing = 1, .written = true});
  for_each_field(batch.adapters, visit);
  for_each_field(batch.replay, visit);
  visit("router_logits", batch.router_logits, Role{.trailing = 1});
  visit("record.ids", batch.record.ids, Role{.trailing = 1, .written = true});
  visit("record.weights", batch.record.weights, Role{.trailing = 1, .written = true});
}

/// Enumerations cross as numbers. A name that is absent keeps its value in `result`.
template <class Struct>
Struct from_dict(const nb::dict& values, Struct result = {}) {
  for_each_field(result, [&]<class T>(std::string_view name, T& field) {
    const nb::str key(name.data(), name.size());
    if (!values.contains(key)) return;
    const nb::object value = values[key];
    if constexpr (std::is_same_v<T, TensorView>) {
      field = Array(value, name).view();
    } else if constexpr (std::is_enum_v<T>) {
      field = static_cast<T>(nb::cast<int>(value));
    } else if (!nb::try_cast(value, field)) {
      refuse(name, std::string("it cannot be ") + nb::repr(value).c_str());
    }
  });
  return result;
}

/// Tensors that are not defined, or that a back end has repacked, are left out.
template <class Struct>
nb::dict to_dict(Struct source, nb::handle owner = nb::none()) {
  nb::dict result;
  for_each_field(source, [&]<class T>(std::string_view name, T& field, auto... /*role*/) {
    const nb::str key(name.data(), name.size());
    if constexpr (std::is_same_v<T, TensorView>) {
      if (field.defined() && (field.data != nullptr || field.elements() == 0))
        result[key] = View{field, nb::borrow(owner)};
    } else if constexpr (std::is_enum_v<T>) {
      result[key] = static_cast<int>(field);
    } else {
      result[key] = field;
    }
  });
  return result;
}

}  // namespace moiety::python
