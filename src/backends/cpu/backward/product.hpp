// What a backward pass knows of one product, y = W x + scale * B A x, for each pair.
#pragma once

#include <cstddef>
#include <span>

#include "backends/cpu/backward/worker.hpp"
#include "backends/cpu/plan.hpp"
#include "core/adapter_table.hpp"

namespace moiety::cpu {

/// An operand for each pair. A token's pairs may have the same one.
struct PairOperands {
  Operands operands;
  int pairs_in_each = 1;

  const std::byte* operator[](const Pair& pair) const { return operands[pair.index / pairs_in_each]; }
  /// `room` has a place for each pair.
  Inputs of(std::span<const Pair> pairs, const std::byte** room) const {
    std::ranges::transform(pairs, room, [&](const Pair& pair) { return (*this)[pair]; });
    return {room, static_cast<int>(pairs.size())};
  }
};

/// The gradient of A is the sum over the pairs of shrunk_gradient input^T, and that of B the sum of output_gradient
/// shrunk^T. So a pair's routing weight is a factor of either `input` or `output_gradient`.
struct BackwardProduct {
  const BaseWeights& weights;
  PairOperands input;
  PairOperands output_gradient;
  PairOperands shrunk;           ///< scale * A input
  PairOperands shrunk_gradient;  ///< scale * B^T output_gradient
  const Factors* factors = nullptr;
};

}  // namespace moiety::cpu
