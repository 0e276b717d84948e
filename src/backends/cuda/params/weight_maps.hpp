#pragma once

#include <cuda.h>

#include "backends/cuda/params/experts_params.hpp"

namespace moiety::cuda {

/// The TMA descriptors of the weights, as a kernel parameter. Their boxes follow `GemmParams::cuts`.
struct WeightMaps {
  CUtensorMap of[kSpreads][kExpertSets][kPhases];
};

}  // namespace moiety::cuda
