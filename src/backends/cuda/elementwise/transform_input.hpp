// Steps that make the token operand of a quantised product, where the product cannot read its input as it is.
#pragma once

#include "backends/cuda/params/experts_params.hpp"
#include "backends/cuda/params/live_rows.hpp"

namespace moiety::cuda {

/// Once for a device.
void prepare_transform_input();

/// Fills the product's `TransformedInput` for this batch: reorders each row by its expert's order, or rounds it to FP8.
void launch_transform_input(const ExpertSet& set, Phase phase, const LiveRows& live, Stream stream);

}  // namespace moiety::cuda
