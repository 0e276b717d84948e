// Not public. For the Python package, whose own steps may fail on one rank just before a collective one.
#pragma once

#include <cstdint>
#include <string>

#include "moiety/layer.hpp"

namespace moiety::detail {

struct Failure {
  /// In place of any collective step. The other ranks then throw, without waiting for their time-out.
  static void report(const ParallelOptions& options, const std::string& reason, Stream stream) noexcept;
  /// By this thread. If it has grown, the other ranks have heard from this one, and no report is due.
  static std::uint64_t headers_sent();
  /// In place of `Layer::dispatch`, or with `whole` of `Layer::forward`. It fails as a bad batch would.
  static PendingCall decline(const Layer& layer, const std::string& reason, Stream stream, bool whole);
};

}  // namespace moiety::detail
