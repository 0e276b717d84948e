#pragma once

#include "backends/cuda/job.hpp"

namespace moiety::cuda {

/// Once for each device, before its first plan.
void prepare_plan();

/// Sorts each bank's pairs by (expert, adapter), and cuts them into tiles, strips and shrinks.
void launch_plan(const Job& job, Stream stream);

}  // namespace moiety::cuda
