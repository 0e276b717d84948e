#include "formats/model/window.hpp"

#include <algorithm>
#include <cstring>

namespace moiety::formats {
namespace {

StoredView cover_of(const StoredView& matrix, const Window& window) {
  const Range rows = window.rows.cover();
  const Range columns = window.columns.cover();
  return matrix.slice(0, rows.begin, rows.count).slice(1, columns.begin, columns.count);
}

}  // namespace

Range Selection::cover() const {
  if (is_range()) return range;
  const auto [least, greatest] = std::ranges::minmax(listed);
  return {least, greatest - least + 1};
}

void copy_window(const TensorView& to, const StoredView& stored, const Window& window) {
  if (window.is_range()) return cover_of(stored, window).copy_to(to);
  std::vector<Tensor> storage;
  const TensorView from = cover_of(stored, window).in_memory(storage);
  const std::int64_t top = window.rows.cover().begin;
  const std::int64_t left = window.columns.cover().begin;
  const std::int64_t bytes = size_of(from.dtype);
  const auto at = [&](const TensorView& matrix, std::int64_t row, std::int64_t column) {
    return static_cast<std::byte*>(matrix.data) + (row * matrix.strides[0] + column * matrix.strides[1]) * bytes;
  };
  for (std::int64_t row = 0; row < window.rows.size(); ++row) {
    for (std::int64_t column = 0; column < window.columns.size(); ++column) {
      std::memcpy(at(to, row, column), at(from, window.rows[row] - top, window.columns[column] - left), bytes);
    }
  }
}

StoredView window_of(const StoredView& matrix, const Window& window, std::vector<Tensor>& storage) {
  if (window.is_range()) return cover_of(matrix, window);
  const TensorView part = storage.emplace_back(Tensor(matrix.dtype, {}, {window.rows.size(), window.columns.size()}));
  copy_window(part, matrix, window);
  return matrix.replaced_by(part);
}

}  // namespace moiety::formats
