#pragma once

#include <cuda.h>

#include "backends/cuda/params/experts_params.hpp"

namespace moiety::cuda {

/// The Hopper kernel's second parameter.
struct WeightMaps {
  CUtensorMap of[kSpreads][kExpertSets][kPhases];
};

}  // namespace moiety::cuda
