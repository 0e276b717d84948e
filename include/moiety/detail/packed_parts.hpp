// Not public. For the engines' plug-ins, which keep quantised experts in the engine's own memory, and only once.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "moiety/experts.hpp"

namespace moiety::detail {

/// The form into which a GPU repacks quantised routed experts is a few parts, each [E, bytes].
struct PackedParts {
  /// For one expert. There are none where the back end reads the weights as they are.
  static std::vector<std::int64_t> bytes(const Experts& experts);
  /// From now on the experts read `parts`, and never their quantised tensors. With `fill`, what they have packed is
  /// copied there. Call it before their first forward.
  static void move(Experts& experts, std::span<const TensorView> parts, bool fill, Stream stream);
  /// Writes the codes, scales and zero points of `routed`, whose codes must be zeros.
  static void unpack(const Experts& experts, const ExpertWeights& routed, Stream stream);
};

}  // namespace moiety::detail
