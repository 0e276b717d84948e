#pragma once

#include <span>
#include <vector>

#include "core/runtime.hpp"
#include "moiety/layer.hpp"

namespace moiety {

/// Updates that are checked and lie on the layer's device, so that applying them cannot stop half-way.
struct StagedUpdates {
  std::vector<Transfer> transfers;
  std::vector<Tensor> storage;
};

StagedUpdates stage_updates(std::span<const WeightUpdate> updates, Device device, Stream stream);

}  // namespace moiety
