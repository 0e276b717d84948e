// The rows and columns of a matrix that a part of a layer holds.
#pragma once

#include <cstdint>
#include <vector>

#include "core/cut.hpp"
#include "moiety/tensor.hpp"

namespace moiety::formats {

/// A range of an axis, or of an order of it.
struct Selection {
  Range range;
  std::vector<std::int32_t> listed;  // with an order: the entry at each place of the range

  static Selection all(std::int64_t size) { return {{0, size}}; }

  std::int64_t size() const { return range.count; }
  bool is_range() const { return listed.empty(); }
  bool is_all(std::int64_t whole) const { return is_range() && size() == whole; }
  std::int64_t operator[](std::int64_t place) const { return is_range() ? range.begin + place : listed[place]; }
  /// The least range that holds every entry.
  Range cover() const;
};

struct Window {
  Selection rows;
  Selection columns;

  bool is_range() const { return rows.is_range() && columns.is_range(); }
};

/// `to` and `from` are host matrices of one dtype. Only the window is read.
void copy_window(const TensorView& to, const TensorView& from, const Window& window);

/// A view of the window, or else a copy of it that `storage` keeps.
TensorView window_of(const TensorView& matrix, const Window& window, std::vector<Tensor>& storage);

}  // namespace moiety::formats
