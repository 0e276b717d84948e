#include "core/groups.hpp"

#include <algorithm>
#include <vector>

#include "core/numeric.hpp"
#include "core/text.hpp"

namespace moiety {

std::optional<std::string> why_not_an_order(const TensorView& group_index, std::int64_t group_size) {
  const std::int64_t in = group_index.shape[0];
  std::vector<std::int32_t> index(in);
  copy(TensorView::contiguous(index.data(), DType::kI32, {}, {in}), group_index);
  std::vector<std::int64_t> members(ceil_div(in, group_size));
  for (const std::int32_t group : index) {
    if (group < 0 || group >= std::ssize(members)) {
      return text("it names group {}; expected 0 to {}", group, members.size() - 1);
    }
    ++members[group];
  }
  for (std::int64_t group = 0; group < std::ssize(members); ++group) {
    const std::int64_t expected = std::min(group_size, in - group * group_size);
    if (members[group] != expected) {
      return text("it puts {} inputs in group {}; expected {}", members[group], group, expected);
    }
  }
  return std::nullopt;
}

}  // namespace moiety
