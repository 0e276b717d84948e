// A tensor of one or two axes as host and device code read it, whatever its dtype.
#pragma once

#include <cstdint>

#include "core/numeric.hpp"

namespace moiety {

struct Strided {
  void* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  std::int64_t rows = 0;
  DType dtype = DType::kF32;

  Strided() = default;
  explicit Strided(const TensorView& view)
      : data(view.defined() ? view.data : nullptr),
        row_stride(view.strides[0]),
        column_stride(view.ndim > 1 ? view.strides[1] : 0),
        rows(view.shape[0]),
        dtype(view.dtype) {}

  MOIETY_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  MOIETY_HOST_DEVICE std::int64_t offset(std::int64_t row, std::int64_t column) const {
    return row * row_stride + column * column_stride;
  }
  MOIETY_HOST_DEVICE float value(std::int64_t row, std::int64_t column = 0) const {
    return load_float(data, dtype, offset(row, column));
  }
  MOIETY_HOST_DEVICE std::int64_t index(std::int64_t row, std::int64_t column = 0) const {
    return index_at(offset(row, column));
  }
  MOIETY_HOST_DEVICE std::int64_t index_at(std::int64_t at) const {
    return dtype == DType::kI64 ? static_cast<const std::int64_t*>(data)[at]
                                : static_cast<const std::int32_t*>(data)[at];
  }
  MOIETY_HOST_DEVICE void set_value(std::int64_t row, std::int64_t column, float value) const {
    store_float(data, dtype, offset(row, column), value);
  }
  MOIETY_HOST_DEVICE void set_index(std::int64_t row, std::int64_t column, int index) const {
    if (dtype == DType::kI64) {
      static_cast<std::int64_t*>(data)[offset(row, column)] = index;
    } else {
      static_cast<std::int32_t*>(data)[offset(row, column)] = index;
    }
  }
};

}  // namespace moiety
