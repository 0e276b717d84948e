// The gradients of the adapters' factors.
#pragma once

#include <span>

#include "backends/cpu/backward/product.hpp"
#include "core/backward.hpp"

namespace moiety::cpu {

/// Each element is summed by one thread, over its adapter's pairs in their order.
struct FactorGradients {
  const Workers& workers;
  int operand_size;
  std::span<const Pair> pairs;  ///< sorted
  int experts;
  const SlotLookup& slots;
  const BackwardProduct& gate;
  const BackwardProduct& up;
  const BackwardProduct& down;
  bool accumulates;

  /// `set` picks the routed experts' or the shared one's.
  void write(std::span<const SlotGradients> wanted, ExpertGradients SlotGradients::*set) const;
};

}  // namespace moiety::cpu
