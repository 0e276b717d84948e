#define FMT_HEADER_ONLY
#include "core/text.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace moiety {

std::string format_text(fmt::string_view pattern, fmt::format_args args) { return fmt::vformat(pattern, args); }

std::string printable(std::string_view raw) {
  // {fmt} escapes the strings of a range, as in ["a\n"]. Its {:?} does the same, but needs version 9. Before 9.1 it
  // runs past the end of a character that is cut short, so it is given three spaces to run into.
  const std::string escaped = fmt::format("{}", std::array{fmt::format("{}   ", raw)});
  std::string result;
  for (std::size_t at = 2; at + 2 < escaped.size(); ++at) {
    // Quotes and backslashes are printable, so they lose the backslash that they were given.
    if (escaped[at] == '\\' && (escaped[at + 1] == '\\' || escaped[at + 1] == '"')) ++at;
    result += escaped[at];
  }
  for (int added = 0; added < 3 && result.ends_with(' '); ++added) result.pop_back();
  return result;
}

Error::Error(ErrorCode code, const std::string& message) : std::runtime_error(printable(message)), code_(code) {}

std::string shape_text(const TensorView& view) {
  std::string result = "[";
  for (int axis = 0; axis < view.ndim; ++axis) result += (axis > 0 ? ", " : "") + std::to_string(view.shape[axis]);
  return result + "]";
}

}  // namespace moiety
