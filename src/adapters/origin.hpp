// Which layer, and which part of it, an adapter was made for. Parts of equal shapes cannot be told apart otherwise.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "moiety/adapter.hpp"

namespace moiety {

struct AdapterOrigin {
  std::optional<int> layer;  // unknown for tensors
  std::string part;          // in words, for messages too; empty for the whole layer
  /// The fingerprint of the whole layer's adapter, from which this part was cut. It is computed only if the processes
  /// of a distributed layer will compare it.
  std::optional<std::uint64_t> whole;

  std::shared_ptr<const AdapterOrigin> with_whole(std::uint64_t fingerprint) const {
    return std::make_shared<const AdapterOrigin>(AdapterOrigin{layer, part, fingerprint});
  }
  /// Throws if `adapter` says that it was made for another.
  void check(const Adapter& adapter) const;
};

}  // namespace moiety
