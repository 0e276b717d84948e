// How kernels tell the host of bad ids without anyone waiting.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/numeric.hpp"
#include "moiety/batch.hpp"

namespace moiety {

/// It lies in host memory that the device can write. Each `Fault` bit has a word of its own, because a GPU can store to
/// host memory but cannot change it atomically.
struct FaultFlags {
  static constexpr int kKinds = 3;
  std::uint32_t raised[kKinds] = {};

  /// `DispatchProblem::faults`, into which a registered dispatcher may OR any bits, and the way back from it.
  std::uint32_t* first_word() { return raised; }
  static FaultFlags* at(std::uint32_t* first_word) { return reinterpret_cast<FaultFlags*>(first_word); }

  /// Returns the `Fault` bits that have been reported, and clears them.
  std::uint32_t take() {
    std::uint32_t bits = 0;
    for (int kind = 0; kind < kKinds; ++kind) {
      const std::atomic_ref flag(raised[kind]);
      if (flag.load(std::memory_order_relaxed) != 0) bits |= flag.exchange(0);
    }
    return bits;
  }
};

MOIETY_HOST_DEVICE inline void report(FaultFlags* faults, std::uint32_t bits) {
  for (int kind = 0; kind < FaultFlags::kKinds; ++kind) {
    if ((bits >> kind & 1) != 0) *static_cast<volatile std::uint32_t*>(&faults->raised[kind]) = 1U << kind;
  }
}

}  // namespace moiety
