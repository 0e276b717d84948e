// Checks of what is fixed when a layer is made.
#pragma once

#include "moiety/layer.hpp"

namespace moiety {

void check_experts(const ExpertsConfig& config, const ExpertWeights& routed, const ExpertWeights& shared);
void check_layer(const LayerConfig& config, const LayerWeights& weights, const LayerOptions& options);

}  // namespace moiety
