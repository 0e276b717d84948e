// Steps that make the token operand of a quantised product, where the product cannot read its input as it is.
#pragma once

#include "backends/cuda/job.hpp"
#include "backends/cuda/staged/live_rows.hpp"

namespace moiety::cuda {

/// The longest row that can be reordered. Its positions are 16-bit, and it must fit shared memory.
inline constexpr int kMaxOrderedDepth = 48 << 10;
/// In an order, a position that holds zero.
inline constexpr std::uint16_t kNoColumn = 0xFFFF;

/// Once for a device.
void prepare_operands();

/// Fills the product's `Operand` for this batch: reorders each row by its expert's order, or rounds it to FP8.
void launch_operand(const Bank& bank, Phase phase, const LiveRows& live, Stream stream);

}  // namespace moiety::cuda
