#define FMT_HEADER_ONLY
#include "core/text.hpp"

#include <fmt/format.h>

namespace moiety {

std::string format_text(fmt::string_view pattern, fmt::format_args args) { return fmt::vformat(pattern, args); }

std::string shape_text(const TensorView& view) {
  std::string result = "[";
  for (int axis = 0; axis < view.ndim; ++axis) result += (axis > 0 ? ", " : "") + std::to_string(view.shape[axis]);
  return result + "]";
}

}  // namespace moiety
