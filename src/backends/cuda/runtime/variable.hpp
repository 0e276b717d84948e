#pragma once

#include <cstdlib>
#include <string_view>

namespace moiety::cuda {

/// An environment variable's value, or an empty one if it is not set.
inline std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace moiety::cuda
