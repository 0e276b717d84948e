// The keys under which the arrays of a call cross to and from Python.
#pragma once

#include <array>
#include <string_view>

#include "moiety/layer.hpp"
#include "moiety/linear.hpp"

namespace moiety::python {

/// How a call treats one of its tensors.
struct Role {
  enum Ids { kNoIds, kAdapterIds, kRequestAdapterIds, kSegments, kRoutingIds, kReplayIds, kExpertMap, kSlabCounts };
  int trailing = -1;  // its axes after those of the tokens; -1 if it has no entry for each token
  bool written = false;
  Ids ids = kNoIds;
  bool updated = false;  // it is written, and its old values count
};

void for_each_field(AdapterChoice& choice, auto visit) {
  visit("adapter_ids", choice.ids, Role{.trailing = 0, .ids = Role::kAdapterIds});
  visit("seg_indptr", choice.seg_indptr, Role{.ids = Role::kSegments});
  visit("req_to_lora", choice.req_to_lora, Role{.ids = Role::kRequestAdapterIds});
  visit("adapter_enabled", choice.enabled, Role{});
  visit("adapter_ranks", choice.ranks, Role{});
}

void for_each_field(Routing& routing, Role::Ids ids, auto visit) {
  visit("expert_ids", routing.ids, Role{.trailing = 1, .ids = ids});
  visit("expert_weights", routing.weights, Role{.trailing = 1});
}

void for_each_field(Batch& batch, auto visit) {
  visit("input", batch.input, Role{.trailing = 1});
  visit("output", batch.output, Role{.trailing = 1, .written = true});
  for_each_field(batch.adapters, visit);
  for_each_field(batch.routing, Role::kRoutingIds, visit);
  visit("expert_map", batch.expert_map, Role{.ids = Role::kExpertMap});
  visit("shared_weights", batch.shared_weights, Role{.trailing = 0});
  visit("input_scales", batch.input_scales, Role{.trailing = 1});
  visit("slab_counts", batch.slab_counts, Role{.ids = Role::kSlabCounts});
}

void for_each_field(LayerBatch& batch, auto visit) {
  visit("input", batch.input, Role{.trailing = 1});
  visit("output", batch.output, Role{.trailing = 1, .written = true});
  for_each_field(batch.adapters, visit);
  for_each_field(batch.replay, Role::kReplayIds, visit);
  visit("router_logits", batch.router_logits, Role{.trailing = 1});
  visit("record.ids", batch.record.ids, Role{.trailing = 1, .written = true});
  visit("record.weights", batch.record.weights, Role{.trailing = 1, .written = true});
}

// `forward` has its outputs under the first of these keys, and `add_update` under the second. A backward has their
// gradients under the third.
inline constexpr std::array<std::array<std::string_view, 3>, kMaxOutputs> kLinearOutputKeys{{
    {"output.0", "updated.0", "output_gradient.0"},
    {"output.1", "updated.1", "output_gradient.1"},
    {"output.2", "updated.2", "output_gradient.2"},
    {"output.3", "updated.3", "output_gradient.3"},
    {"output.4", "updated.4", "output_gradient.4"},
    {"output.5", "updated.5", "output_gradient.5"},
    {"output.6", "updated.6", "output_gradient.6"},
    {"output.7", "updated.7", "output_gradient.7"},
    {"output.8", "updated.8", "output_gradient.8"},
    {"output.9", "updated.9", "output_gradient.9"},
}};

void for_each_field(LinearBatch& batch, auto visit) {
  visit("input", batch.input, Role{.trailing = 1});
  for_each_field(batch.adapters, visit);
  for (int i = 0; i < kMaxOutputs; ++i) {
    visit(kLinearOutputKeys[i][0], batch.outputs[i], Role{.trailing = 1, .written = true});
    visit(kLinearOutputKeys[i][1], batch.outputs[i], Role{.trailing = 1, .written = true, .updated = true});
  }
}

/// A batch, and the further tensors that a call takes beside it.
template <class AnyBatch, class Others>
struct Extended : AnyBatch {
  Others others;
};

/// What a `Layer`'s forward may hand out for an auxiliary loss.
struct HandedOut {
  TensorView logits;
};

void for_each_field(HandedOut& handed_out, auto visit) {
  visit("logits", handed_out.logits, Role{.trailing = 1, .written = true});
}

void for_each_field(Gradients& gradients, auto visit) {
  visit("output_gradient", gradients.output, Role{.trailing = 1});
  visit("input_gradient", gradients.input, Role{.trailing = 1, .written = true});
  visit("expert_weights_gradient", gradients.routing_weights, Role{.trailing = 1, .written = true});
  visit("shared_weights_gradient", gradients.shared_weights, Role{.trailing = 0, .written = true});
}

void for_each_field(LayerGradients& gradients, auto visit) {
  visit("output_gradient", gradients.output, Role{.trailing = 1});
  visit("logits_gradient", gradients.logits, Role{.trailing = 1});
  visit("input_gradient", gradients.input, Role{.trailing = 1, .written = true});
  visit("router_logits_gradient", gradients.router_logits, Role{.trailing = 1, .written = true});
  visit("expert_weights_gradient", gradients.replay_weights, Role{.trailing = 1, .written = true});
}

void for_each_field(LinearGradients& gradients, auto visit) {
  visit("input_gradient", gradients.input, Role{.trailing = 1, .written = true});
  for (int i = 0; i < kMaxOutputs; ++i) visit(kLinearOutputKeys[i][2], gradients.outputs[i], Role{.trailing = 1});
}

template <class AnyBatch, class Others>
void for_each_field(Extended<AnyBatch, Others>& extended, auto visit) {
  for_each_field(static_cast<AnyBatch&>(extended), visit);
  for_each_field(extended.others, visit);
}

}  // namespace moiety::python
