// Which layer, and which part of it, an adapter was made for. Parts of equal shapes cannot be told apart otherwise.
#pragma once

#include <optional>
#include <string>

#include "moiety/adapter.hpp"

namespace moiety {

struct AdapterOrigin {
  std::optional<int> layer;  // unknown for tensors
  std::string part;          // in words, for messages too; empty for the whole layer

  /// Throws if `adapter` says that it was made for another.
  void check(const Adapter& adapter) const;
};

}  // namespace moiety
