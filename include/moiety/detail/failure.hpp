// Not public. For the Python package, whose own steps may fail on one rank just before a collective one.
#pragma once

#include <string>

#include "moiety/layer.hpp"

namespace moiety::detail {

struct Failure {
  /// In place of making a layer, or of changing an adapter. The other ranks then throw, with `reason`, without waiting
  /// for their time-out.
  static void report(const ParallelOptions& options, const std::string& reason, Stream stream) noexcept;
  /// In place of `Layer::dispatch`. It fails as a bad batch would.
  static PendingCall decline(const Layer& layer, const std::string& reason, Stream stream);
};

}  // namespace moiety::detail
