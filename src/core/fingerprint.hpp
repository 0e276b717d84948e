// Fingerprints: 64-bit hashes by which ranks compare values that they must hold alike. They are sums of one term for
// each value, so any number of threads may add them up in any order. They find accidents, and would not stop a forger.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

#include "core/numeric.hpp"
#include "moiety/adapter.hpp"

namespace moiety {

using Fingerprint = std::uint64_t;

/// The hash of `value` under `key`, by the final steps of the SplitMix64 generator.
MOIETY_HOST_DEVICE inline Fingerprint mix(Fingerprint key, std::uint64_t value) {
  Fingerprint bits = key + (value + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

/// The term for `value` at `place` of a sequence.
MOIETY_HOST_DEVICE inline Fingerprint term_of(Fingerprint key, std::int64_t place, std::uint64_t value) {
  return mix(key + value, place);
}

/// Unlike std::hash, it is the same in every build.
inline Fingerprint fingerprint_of(std::string_view bytes, Fingerprint key = 0) {
  Fingerprint sum = mix(key, bytes.size());
  const auto words = static_cast<std::int64_t>(bytes.size() / 8);
  for (std::int64_t place = 0; place < words; ++place) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes.data() + 8 * place, 8);
    sum += mix(mix(key, place), word);
  }
  for (const char byte : bytes.substr(8 * words)) sum = mix(sum, static_cast<unsigned char>(byte));
  return sum;
}

/// Of the shape and the values of a tensor of up to three axes, on any device. For one on a GPU it waits for `stream`.
Fingerprint fingerprint_of(const TensorView& values, int threads, Stream stream = {});
Fingerprint fingerprint_of(const Adapter& adapter, int threads, Stream stream);

/// A tensor of up to three axes, as a stack of matrices. A float counts by its value, whatever its dtype.
struct HashedValues {
  const void* data = nullptr;
  DType dtype = DType::kF32;
  std::int64_t shape[3] = {1, 1, 1};
  std::int64_t strides[3] = {};

  HashedValues() = default;
  explicit HashedValues(const TensorView& view) : data(view.defined() ? view.data : nullptr), dtype(view.dtype) {
    for (int axis = 0; axis < view.ndim; ++axis) {
      shape[3 - view.ndim + axis] = view.shape[axis];
      strides[3 - view.ndim + axis] = view.strides[axis];
    }
    if (data == nullptr) shape[0] = shape[2] = 0;
  }

  MOIETY_HOST_DEVICE std::int64_t rows() const { return shape[0] * shape[1]; }
  MOIETY_HOST_DEVICE std::int64_t columns() const { return shape[2]; }

  /// The terms of every `step`th value of a row, from `first` up to `end`.
  MOIETY_HOST_DEVICE Fingerprint sum(Fingerprint key, std::int64_t row, std::int64_t first, std::int64_t end,
                                     int step) const {
    const Span span{mix(key, row), row / shape[1] * strides[0] + row % shape[1] * strides[1], first,
                    end < columns() ? end : columns(), step};
    switch (dtype) {
      case DType::kBF16:
        return sum<std::uint16_t>(span, [](std::uint16_t bits) { return std::uint32_t{bits} << 16; });
      case DType::kF16:
        return sum<std::uint16_t>(span, [](std::uint16_t bits) { return bits_as<std::uint32_t>(from_f16(bits)); });
      case DType::kF32:
      case DType::kI32:
        return sum<std::uint32_t>(span, [](std::uint32_t bits) { return bits; });
      case DType::kI64:
        return sum<std::uint64_t>(span, [](std::uint64_t bits) { return bits; });
      default:
        return sum<std::uint8_t>(span, [](std::uint8_t bits) { return bits; });
    }
  }

 private:
  struct Span {
    Fingerprint key;
    std::int64_t offset;
    std::int64_t first;
    std::int64_t end;
    int step;
  };

  template <class Stored, class Widen>
  MOIETY_HOST_DEVICE Fingerprint sum(const Span& span, Widen widen) const {
    Fingerprint total = 0;
    for (std::int64_t column = span.first; column < span.end; column += span.step) {
      total += term_of(span.key, column, widen(load<Stored>(span.offset + column * strides[2])));
    }
    return total;
  }

  template <class Stored>
  MOIETY_HOST_DEVICE Stored load(std::int64_t index) const {
#ifdef __CUDA_ARCH__
    return static_cast<const Stored*>(data)[index];
#else
    Stored bits;  // a file's tensors need not be aligned
    std::memcpy(&bits, static_cast<const std::byte*>(data) + index * std::int64_t{sizeof(Stored)}, sizeof(Stored));
    return bits;
#endif
  }
};

}  // namespace moiety
