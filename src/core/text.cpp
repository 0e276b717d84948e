#define FMT_HEADER_ONLY
#include "core/text.hpp"

#include <fmt/format.h>

namespace moiety {

std::string format_text(fmt::string_view pattern, fmt::format_args args) { return fmt::vformat(pattern, args); }

std::string printable(std::string_view raw) {
  const std::string quoted = fmt::format("{:?}", raw);
  std::string result;
  for (std::size_t at = 1; at + 1 < quoted.size(); ++at) {
    // Quotes and backslashes lose the backslash that they were given, or escaping a message again would double it.
    if (quoted[at] == '\\' && (quoted[at + 1] == '\\' || quoted[at + 1] == '"')) ++at;
    result += quoted[at];
  }
  return result;
}

Error::Error(ErrorCode code, const std::string& message) : std::runtime_error(printable(message)), code_(code) {}

std::string shape_text(const TensorView& view) {
  std::string result = "[";
  for (int axis = 0; axis < view.ndim; ++axis) result += (axis > 0 ? ", " : "") + std::to_string(view.shape[axis]);
  return result + "]";
}

}  // namespace moiety
