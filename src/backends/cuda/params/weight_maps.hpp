#pragma once

#include <cuda.h>

#include "backends/cuda/params/experts_params.hpp"

namespace moiety::cuda {

/// The TMA descriptors of the weights, as a kernel parameter.
union WeightMaps {
  CUtensorMap of[kSpreads][kExpertSets][kPhases];  // their boxes follow `GemmParams::cuts`
  CUtensorMap transposed[2];                       // gate and up, or one matrix twice: a launch has only one GEMM
};

}  // namespace moiety::cuda
