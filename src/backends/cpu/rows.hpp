// Between the caller's tensors, of any type and strides, and the kernels' panels and operands.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "backends/cpu/isa.hpp"
#include "core/arena.hpp"

namespace moiety::cpu {

/// How many of `columns` the panel that starts at `first` has.
inline int panel_width(std::int64_t first, std::int64_t columns) {
  return static_cast<int>(std::min<std::int64_t>(kPanelWidth, columns - first));
}

inline TensorView take_tensor(Arena& arena, DType dtype, std::initializer_list<std::int64_t> shape) {
  TensorView view = TensorView::contiguous(nullptr, dtype, {}, shape);
  view.data = arena.take<std::byte>(view.elements() * size_of(dtype));
  return view;
}

/// The last axis of a float tensor, at one index of the others.
class Row {
 public:
  Row(const TensorView& view, std::int64_t first_index, std::int64_t second_index = 0)
      : data_(view.data),
        offset_(first_index * view.strides[0] + second_index * view.strides[1]),
        stride_(view.strides[view.ndim - 1]),
        size_(view.shape[view.ndim - 1]),
        dtype_(view.dtype) {}

  std::int64_t size() const { return size_; }
  /// The panel that starts at `column`, padded with zeros.
  Sums read(std::int64_t column) const;
  void write(std::int64_t column, const Sums& sums) const;
  /// These two are for contiguous f32.
  float* floats() const { return static_cast<float*>(data_) + offset_; }
  void prefetch(std::int64_t column) const {
    const float* values = floats() + column;
    __builtin_prefetch(values, 1, 2);
    __builtin_prefetch(values + panel_width(column, size_) - 1, 1, 2);
  }

 private:
  void* data_;
  std::int64_t offset_;
  std::int64_t stride_;
  std::int64_t size_;
  DType dtype_;
};

inline void scale(Sums& sums, float factor) {
  for (float& value : sums.values) value *= factor;
}

inline void add(Sums& sums, const Sums& term, float factor = 1) {
  for (int i = 0; i < kPanelWidth; ++i) sums.values[i] += factor * term.values[i];
}

/// Operands of one depth, in a workspace.
class Operands {
 public:
  Operands() = default;
  /// With `fixed_point`, each has room for `append_fixed_point`.
  Operands(Arena& arena, const Multiplier& multiplier, std::int64_t count, std::int64_t depth, bool fixed_point = false)
      : multiplier_(&multiplier),
        // An odd number of cache lines apart, they do not crowd into the same sets.
        stride_((round_up(depth, kPanelWidth) * multiplier.operand_size +
                 (fixed_point ? round_up(multiplier.fixed_point_bytes(depth), kCacheLine) : 0)) |
                kCacheLine),
        data_(arena.take<std::byte>(depth == 0 ? 0 : count * stride_)) {}

  std::byte* operator[](std::int64_t index) const { return data_ + index * stride_; }

  /// Sets the panel that starts at `column`, of an operand that ends at `depth`.
  void set(std::int64_t index, std::int64_t column, std::int64_t depth, Sums& sums) const {
    std::fill(sums.values + panel_width(column, depth), sums.values + kPanelWidth, 0.F);
    multiplier_->pack(sums, data_ + index * stride_ + column * multiplier_->operand_size);
  }
  void set(std::int64_t index, const Row& row) const;
  void append_fixed_point(std::int64_t index, std::int64_t depth) const {
    multiplier_->append_fixed_point((*this)[index], depth);
  }

 private:
  const Multiplier* multiplier_ = nullptr;
  std::int64_t stride_ = 0;
  std::byte* data_ = nullptr;
};

/// A matrix whose rows are contiguous.
struct Matrix {
  const std::byte* data;
  std::int64_t row_bytes;
  std::int64_t rows;
  std::int64_t depth;

  Panel panel(std::int64_t first_row) const {
    return {data + first_row * row_bytes, row_bytes, depth, panel_width(first_row, rows), prefers_one_run()};
  }
};

}  // namespace moiety::cpu
