// From an MoE layer's weights and options to what it asks of its adapters.
#pragma once

#include "adapters/factor_layout.hpp"
#include "moiety/experts.hpp"

namespace moiety {

/// This process's slice of fully sharded adapters. It is the whole if they are not sharded.
Cut factor_cut(const Options& options);

/// Both are already checked.
AdapterRules adapter_rules_of(const LayerWeights& weights, const Options& options);

}  // namespace moiety
