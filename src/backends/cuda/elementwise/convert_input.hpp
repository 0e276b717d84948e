#pragma once

#include "backends/cuda/params/live_rows.hpp"
#include "moiety/batch.hpp"

namespace moiety::cuda {

/// Writes the batch's input, of floats or of E4M3 with its scales, to `output`: [T, H] in 16 bits, with rows that start
/// on 16 bytes and are padded to them.
void launch_convert_input(const Batch& batch, const LiveRows& live, const TensorView& output, Stream stream);

}  // namespace moiety::cuda
