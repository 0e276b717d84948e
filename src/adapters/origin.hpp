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
  /// Of the adapter for the whole layer that this part comes from. It is taken only where ranks will compare it.
  std::optional<std::uint64_t> whole;

  std::shared_ptr<const AdapterOrigin> with_whole(std::uint64_t fingerprint) const {
    return std::make_shared<const AdapterOrigin>(AdapterOrigin{layer, part, fingerprint});
  }
  /// Throws if `adapter` says that it was made for another.
  void check(const Adapter& adapter) const;
};

}  // namespace moiety
