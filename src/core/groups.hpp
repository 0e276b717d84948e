// The groups of inputs that share a scale.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "moiety/config.hpp"

namespace moiety {

/// Kernels change scales only between vectors, so a group is a multiple of 16 inputs, or the whole row.
constexpr bool is_valid_group_size(std::int64_t group_size, std::int64_t in) {
  return group_size >= in || (group_size > 0 && group_size % 16 == 0);
}

/// Kernels sort the inputs by group, so an index must give each group as many inputs as k / group_size does. Says what
/// is wrong with one expert's, which is [in] i32 on any device.
std::optional<std::string> why_not_an_order(const TensorView& group_index, std::int64_t group_size);

}  // namespace moiety
