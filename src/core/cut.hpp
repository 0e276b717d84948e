// How an axis is divided among ranks: the one statement of who holds what.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/numeric.hpp"

namespace moiety {

struct Range {
  std::int64_t begin = 0;
  std::int64_t count = 0;

  std::int64_t end() const { return begin + count; }
};

/// Slice `index` of `count`. Slices are whole units, and the first ones take what is left over. Where there are too few
/// units, they are halved; a slice then lies within one of the full units.
struct Cut {
  int index = 0;
  int count = 1;
  std::int64_t unit = 1;  // a power of two

  bool divides() const { return count > 1; }

  /// It is empty only if `size` is less than `count`.
  Range of(std::int64_t size) const {
    std::int64_t step = unit;
    while (step > 1 && ceil_div(size, step) < count) step /= 2;
    const std::int64_t units = ceil_div(size, step);
    const auto start = [&](std::int64_t slice) {
      return std::min((slice * (units / count) + std::min(slice, units % count)) * step, size);
    };
    return {start(index), start(index + 1) - start(index)};
  }
};

}  // namespace moiety
