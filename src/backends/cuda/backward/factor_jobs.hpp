// Cuts the gradients that a caller wants of the factors into jobs, and those into launches.
#pragma once

#include "backends/cuda/backward/factors.hpp"
#include "core/backward.hpp"

namespace moiety::cuda {

/// Indices of `FactorLaunch::rows`.
enum FactorIndex { kDownA, kDownB, kGateUpA, kFirstB, kSecondB };

/// How many floats the partial sums of a batch may take, where a set has `rows` and no matrix is wider than `features`.
std::int64_t partial_sums_room(std::int64_t rows, std::int64_t features);

/// `launch` has all but its jobs.
void launch_factor_jobs(FactorLaunch& launch, std::span<const SlotGradients> wanted, ExpertSetIndex set,
                        std::span<float> partials, Stream stream);

}  // namespace moiety::cuda
