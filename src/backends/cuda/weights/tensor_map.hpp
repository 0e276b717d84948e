#pragma once

#include <cuda.h>

#include "backends/cuda/weights/plain_weights.hpp"

namespace moiety::cuda {

/// The TMA descriptor of plain weights. Its box is one k-tile of `rows` weight rows, with gate and up taking turns in
/// eights.
CUtensorMap tensor_map(const PlainWeights& weights, int rows);

}  // namespace moiety::cuda
