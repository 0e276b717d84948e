// The keys under which the arrays of a call cross to and from Python.
#pragma once

#include "moiety/layer.hpp"

namespace moiety::python {

/// How a call treats one of its tensors.
struct Role {
  enum Ids { kNoIds, kAdapterIds, kRequestAdapterIds, kSegments, kRoutingIds, kReplayIds, kExpertMap, kSlabCounts };
  int trailing = -1;  // its axes after those of the tokens; -1 if it has no entry for each token
  bool written = false;
  Ids ids = kNoIds;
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

}  // namespace moiety::python
