// The rows and columns of a matrix that a part of a layer holds.
#pragma once

#include <cstdint>
#include <vector>

#include "core/cut.hpp"
#include "formats/io/stored_view.hpp"

namespace moiety::formats {

/// Some entries of an axis: a range of it, or a range of a permutation of it, whose entries are then listed.
struct Selection {
  Range range;
  std::vector<std::int32_t> listed;  // for a permutation: the entry at each place of the range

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

/// `to` is a host matrix of the same dtype as `stored`. Only the ranges that cover the window are read.
void copy_window(const TensorView& to, const StoredView& stored, const Window& window);

/// A view of the window, or else a copy of it that `storage` keeps.
StoredView window_of(const StoredView& matrix, const Window& window, std::vector<Tensor>& storage);

}  // namespace moiety::formats
