// From a projection's tensors to its values: the one statement of the weight formats.
#pragma once

#include <cstdint>

#include "core/numeric.hpp"
#include "moiety/batch.hpp"
#include "moiety/config.hpp"

namespace moiety {

MOIETY_HOST_DEVICE constexpr bool is_integer(WeightFormat format) {
  return format == WeightFormat::kInt4 || format == WeightFormat::kInt8;
}
MOIETY_HOST_DEVICE constexpr bool is_four_bit(WeightFormat format) {
  return format == WeightFormat::kInt4 || format == WeightFormat::kFp4;
}
/// The last axis of `Projection::weight`.
MOIETY_HOST_DEVICE constexpr std::int64_t stored_columns(WeightFormat format, std::int64_t in) {
  return is_four_bit(format) ? ceil_div(in, 2) : in;
}
/// The code that stands for zero where a projection has no `zeros`.
MOIETY_HOST_DEVICE constexpr int default_zero(WeightFormat format) {
  return format == WeightFormat::kInt4 ? 8 : format == WeightFormat::kInt8 ? 128 : 0;
}

/// A validated projection of any format, plain included, as host and device code read it.
struct WeightReader {
  struct Array {
    const void* data = nullptr;
    std::int64_t strides[3] = {};
    DType dtype = DType::kF32;

    Array() = default;
    explicit Array(const TensorView& view)
        : data(view.defined() ? view.data : nullptr),
          strides{view.strides[0], view.strides[1], view.strides[2]},
          dtype(view.dtype) {}

    MOIETY_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
    MOIETY_HOST_DEVICE std::int64_t offset(std::int64_t i, std::int64_t j, std::int64_t k) const {
      return i * strides[0] + j * strides[1] + k * strides[2];
    }
    template <class T>
    MOIETY_HOST_DEVICE T at(std::int64_t i, std::int64_t j = 0, std::int64_t k = 0) const {
      return static_cast<const T*>(data)[offset(i, j, k)];
    }
  };

  WeightFormat format = WeightFormat::kPlain;
  std::int64_t group_size = 0;
  std::int64_t block_rows = 1;
  Array weight;
  Array scales;
  Array zeros;
  Array group_index;
  Array global_scale;

  WeightReader() = default;
  explicit WeightReader(const Projection& projection)
      : format(projection.quantization.format),
        group_size(projection.quantization.group_size),
        block_rows(projection.quantization.block_rows),
        weight(projection.weight),
        scales(projection.quantization.scales),
        zeros(projection.quantization.zeros),
        group_index(projection.quantization.group_index),
        global_scale(projection.quantization.global_scale) {}

  /// The stored four or eight bits.
  MOIETY_HOST_DEVICE std::uint8_t code(std::int64_t expert, std::int64_t row, std::int64_t column) const {
    if (!is_four_bit(format)) return weight.at<std::uint8_t>(expert, row, column);
    return weight.at<std::uint8_t>(expert, row, column / 2) >> 4 * (column % 2) & 15;
  }
  MOIETY_HOST_DEVICE std::int64_t group(std::int64_t expert, std::int64_t column) const {
    return group_index ? group_index.at<std::int32_t>(expert, column) : column / group_size;
  }
  MOIETY_HOST_DEVICE int zero(std::int64_t expert, std::int64_t row, std::int64_t group) const {
    return zeros ? zeros.at<std::uint8_t>(expert, row, group) : default_zero(format);
  }
  /// With the global scale.
  MOIETY_HOST_DEVICE float scale(std::int64_t expert, std::int64_t row, std::int64_t group) const {
    const float own = load_scale(scales.data, scales.dtype, scales.offset(expert, row / block_rows, group));
    return global_scale ? own * global_scale.at<float>(expert) : own;
  }

  MOIETY_HOST_DEVICE float value(std::int64_t expert, std::int64_t row, std::int64_t column) const {
    if (format == WeightFormat::kPlain)
      return load_float(weight.data, weight.dtype, weight.offset(expert, row, column));
    const std::uint8_t bits = code(expert, row, column);
    const std::int64_t its_group = group(expert, column);
    const float unscaled = is_integer(format)             ? static_cast<float>(bits - zero(expert, row, its_group))
                           : format == WeightFormat::kFp8 ? from_e4m3(bits)
                                                          : from_e2m1(bits);
    return unscaled * scale(expert, row, its_group);
  }
};

/// A checked input of E4M3 with its scales, as the one matrix of expert 0.
inline WeightReader fp8_input_reader(const Batch& batch) {
  const std::int64_t group_size = batch.input_scales.shape[1] == 1 ? batch.input.shape[1] : kInputScaleGroup;
  return WeightReader(
      {.weight = batch.input.repeat(0),
       .quantization = {
           .format = WeightFormat::kFp8, .group_size = group_size, .scales = batch.input_scales.repeat(0)}});
}

}  // namespace moiety
