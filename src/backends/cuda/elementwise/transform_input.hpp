// Kernels that make the tokens of a quantised GEMM, where it cannot read its input as it is.
#pragma once

#include "backends/cuda/params/experts_params.hpp"
#include "backends/cuda/params/live_rows.hpp"

namespace moiety::cuda {

/// Once for a device.
void prepare_transform_input();

/// Fills the GEMM's `TransformedInput` for this batch: puts each row in its expert's act-order, or rounds it to FP8.
void launch_transform_input(const ExpertSet& set, Phase phase, const LiveRows& live, Stream stream);

}  // namespace moiety::cuda
