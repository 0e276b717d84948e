// Fully sharded adapters. Each process shrinks with its slice of A, an all-reduce sums the results, and each process
// expands the sum with its slice of B.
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

/// If the layer has an `adapter_group` and no other group, this makes each of its calls begin with a handshake over
/// that group. The processes know each other's layers only by the order in which they made them. So this must be the
/// last step of making a layer, or one that failed would take a number.
void join_adapter_group(LayerState& state, int top_k, Fingerprint checkpoint = 0);

void forward_in_adapter_group(const LayerState& state, Stream stream, const std::function<void()>& forward);

/// Runs the forward of a layer without groups. The other processes of an `adapter_group` expect a header from each
/// call, so this sends one even if the call fails early or has no tokens.
template <class Forward>
void with_adapter_group(const LayerState& state, Stream stream, const Forward& forward) {
  state.pool.holdings == nullptr ? forward() : forward_in_adapter_group(state, stream, std::cref(forward));
}

}  // namespace moiety
