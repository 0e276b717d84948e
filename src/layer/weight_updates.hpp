// Changing the base weights of a layer that other threads and streams may be running.
#pragma once

#include <span>
#include <vector>

#include "core/runtime.hpp"
#include "layer/compute/adapted_runner.hpp"
#include "moiety/layer.hpp"

namespace moiety {

/// Updates that are checked and lie on the layer's device, so that applying them cannot stop half-way.
struct StagedUpdates {
  std::vector<Transfer> transfers;
  std::vector<Tensor> storage;
};

StagedUpdates stage_updates(std::span<const WeightUpdate> updates, Device device, Stream stream);

/// Makes the transfers into the weights, and has the runners refresh their copies, all between two forwards. If it is
/// `counted`, the next call of a layer over several processes checks that all of them have made as many changes.
void change_weights(const LayerState& state, std::span<AdaptedRunner* const> runners,
                    std::span<const Transfer> transfers, bool counted, Stream stream);

}  // namespace moiety
