// Fully sharded adapters: a rank shrinks with its slice of A, the ranks add up their results, and each expands the sum
// with its slice of B.
#pragma once

#include <functional>
#include <memory>

#include "layer/compute/layer_state.hpp"
#include "moiety/backend.hpp"

namespace moiety {

/// values += scale * B A input, times the routing weights if `weighted`.
using AddLora = std::function<void(const HookCall& call, const Factors* factors, const TensorView& input,
                                   const TensorView& values, bool weighted)>;

/// Adds the routed experts' terms ahead of a call's own hooks. `runner` was prepared for a `problem` with hooks.
std::unique_ptr<Runner> with_sharded_adapters(std::unique_ptr<Runner> runner, const Problem& problem,
                                              const LayerState& state, AddLora add_lora);

/// Has the calls of a layer without groups compare the ranks of its `adapter_group`, if it has one. It is the last step
/// of making the layer, since the ranks know each other's layers by their order.
void join_adapter_group(LayerState& state, int top_k, Fingerprint checkpoint = 0);

void forward_in_adapter_group(const LayerState& state, Stream stream, const std::function<void()>& forward);

/// Runs the forward of a layer without groups, so that the other ranks of an `adapter_group` hear of it even if it
/// fails or has no tokens.
template <class Forward>
void with_adapter_group(const LayerState& state, Stream stream, const Forward& forward) {
  state.pool.holdings == nullptr ? forward() : forward_in_adapter_group(state, stream, std::cref(forward));
}

}  // namespace moiety
