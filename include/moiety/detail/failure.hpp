// Not public. For the Python package, whose own steps may fail on one rank just before a collective one.
#pragma once

#include <cstdint>
#include <string>

#include "moiety/layer.hpp"

namespace moiety::detail {

struct Failure {
  /// Call it in place of any collective step. The other ranks then throw, without waiting for their time-out.
  static void report(const ParallelOptions& options, const std::string& reason, Stream stream) noexcept;
  /// How many headers this thread has sent. If a step that failed has sent one, the other ranks have heard from this
  /// one, and it must not `report`.
  static std::uint64_t headers_sent();
  /// In place of `Layer::dispatch`, or with `whole` of `Layer::forward`. It fails as a bad batch would.
  static PendingCall decline(const Layer& layer, const std::string& reason, Stream stream, bool whole);
};

}  // namespace moiety::detail
