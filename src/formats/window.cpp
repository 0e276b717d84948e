#include "formats/window.hpp"

#include <algorithm>
#include <cstring>

namespace moiety::formats {
namespace {

TensorView ranges_of(const TensorView& matrix, const Window& window) {
  return matrix.slice(0, window.rows.range.begin, window.rows.size())
      .slice(1, window.columns.range.begin, window.columns.size());
}

}  // namespace

Range Selection::cover() const {
  if (is_range()) return range;
  const auto [least, greatest] = std::ranges::minmax(listed);
  return {least, greatest - least + 1};
}

void copy_window(const TensorView& to, const TensorView& from, const Window& window) {
  if (window.is_range()) return copy(to, ranges_of(from, window));
  const std::int64_t bytes = size_of(from.dtype);
  const auto at = [&](const TensorView& matrix, std::int64_t row, std::int64_t column) {
    return static_cast<std::byte*>(matrix.data) + (row * matrix.strides[0] + column * matrix.strides[1]) * bytes;
  };
  for (std::int64_t row = 0; row < window.rows.size(); ++row) {
    for (std::int64_t column = 0; column < window.columns.size(); ++column) {
      std::memcpy(at(to, row, column), at(from, window.rows[row], window.columns[column]), bytes);
    }
  }
}

TensorView window_of(const TensorView& matrix, const Window& window, std::vector<Tensor>& storage) {
  if (window.is_range()) return ranges_of(matrix, window);
  const TensorView part = storage.emplace_back(Tensor(matrix.dtype, {}, {window.rows.size(), window.columns.size()}));
  copy_window(part, matrix, window);
  return part;
}

}  // namespace moiety::formats
