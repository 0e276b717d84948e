// What a runner that repacks quantised weights offers an owner who wants the packed form to be the only one.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "moiety/config.hpp"

namespace moiety {

/// The routed experts' packed form is a few parts, each with the same number of bytes for every expert.
class PackedStore {
 public:
  virtual ~PackedStore() = default;

  /// For one expert.
  virtual std::vector<std::int64_t> part_bytes() const = 0;
  /// From now on the runner reads `parts`, each [E, bytes]. With `fill`, it first copies its own there.
  virtual void move_to(std::span<const TensorView> parts, bool fill, Stream stream) = 0;
  /// Writes the codes, scales and zero points of `routed`, whose codes must be zeros and contiguous in each row.
  virtual void unpack(const ExpertWeights& routed, Stream stream) const = 0;
};

}  // namespace moiety
