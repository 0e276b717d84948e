#pragma once

#include <cuda.h>

#include "backends/cuda/weights/plain_weights.hpp"

namespace moiety::cuda {

/// The TMA descriptor of plain weights. Its box is one k-tile of `rows` weight rows, with gate and up taking turns in
/// eights.
CUtensorMap tensor_map(const PlainWeights& weights, int rows);

/// That of a 16-bit matrix whose rows start on 16 bytes. Its box is `k_tiles` of `rows`, and its coordinates are
/// (column, row, 0). With several k-tiles the matrix must have a whole number of them, and the coordinates are (0, row,
/// k-tile).
CUtensorMap matrix_map(const TensorView& matrix, int rows, int k_tiles);

/// That of 16-bit weights [E, out, in] for a backward pass. Its box is 64 by 64, at (input, output, expert).
CUtensorMap transposed_map(const TensorView& weights);

}  // namespace moiety::cuda
