// Not public. For the Python package, which notices some writes to the weights by itself.
#pragma once

#include "moiety/layer.hpp"

namespace moiety::detail {

struct Copies {
  /// As `Layer::weights_changed`, but the ranks do not count it as an update, since not all of them may notice.
  static void follow(Layer& layer, Stream stream);
};

}  // namespace moiety::detail
