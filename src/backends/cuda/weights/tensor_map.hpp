#pragma once

#include <cuda.h>

#include "backends/cuda/weights/plain_weights.hpp"

namespace moiety::cuda {

/// Its box is one slice of K by `rows` weight rows, with gate and up taking turns in eights.
CUtensorMap tensor_map(const PlainWeights& weights, int rows);

}  // namespace moiety::cuda
