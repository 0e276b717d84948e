#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string_view>

#include "moiety/device.hpp"

namespace moiety {

/// The last two are for quantised tensors: E4M3 without infinities, and E8M0, a power of two.
enum class DType { kF32, kF16, kBF16, kI32, kI64, kU8, kF8E4M3, kF8E8M0 };

constexpr std::int64_t size_of(DType dtype) {
  if (dtype == DType::kF16 || dtype == DType::kBF16) return 2;
  return dtype == DType::kI64 ? 8 : dtype == DType::kF32 || dtype == DType::kI32 ? 4 : 1;
}
constexpr bool is_float8(DType dtype) { return dtype == DType::kF8E4M3 || dtype == DType::kF8E8M0; }
/// What "any float type" means. It excludes the 8-bit ones.
constexpr bool is_float(DType dtype) { return dtype == DType::kF32 || dtype == DType::kF16 || dtype == DType::kBF16; }
/// "f32", "f16", "bf16", "i32", "i64", "u8", "f8_e4m3" or "f8_e8m0".
std::string_view name_of(DType dtype);

/// Memory that someone else owns. Strides count elements and may be zero. A default view means "not given".
struct TensorView {
  static constexpr int kMaxDims = 4;

  void* data = nullptr;
  DType dtype = DType::kF32;
  Device device;
  int ndim = 0;
  std::array<std::int64_t, kMaxDims> shape{};
  std::array<std::int64_t, kMaxDims> strides{};

  static TensorView contiguous(const void* data, DType dtype, Device device, std::span<const std::int64_t> shape);
  static TensorView contiguous(const void* data, DType dtype, Device device, std::initializer_list<std::int64_t> shape);

  bool defined() const { return ndim > 0; }
  std::int64_t elements() const;
  bool is_contiguous() const;

  /// Drops `axis`, keeping entry `index` of it.
  TensorView select(int axis, std::int64_t index) const;
  /// Keeps `count` entries of `axis`, `step` apart, from `begin`.
  TensorView slice(int axis, std::int64_t begin, std::int64_t count, std::int64_t step = 1) const;
  TensorView transpose(int first_axis, int second_axis) const;
  /// Inserts an axis along which the tensor repeats `count` times.
  TensorView repeat(int axis, std::int64_t count = 1) const;
  /// Splits `axis` in two, the first of `outer` entries.
  TensorView split(int axis, std::int64_t outer) const;

  bool operator==(const TensorView&) const = default;
};

/// A contiguous tensor that owns its memory. Copies share it.
class Tensor {
 public:
  Tensor() = default;
  /// The values are left uninitialised.
  Tensor(DType dtype, Device device, std::span<const std::int64_t> shape);
  Tensor(DType dtype, Device device, std::initializer_list<std::int64_t> shape);

  const TensorView& view() const { return view_; }
  operator const TensorView&() const { return view_; }  // NOLINT(google-explicit-constructor)
  std::size_t bytes() const { return view_.elements() * size_of(view_.dtype); }

 private:
  TensorView view_;
  std::shared_ptr<void> memory_;
};

/// Copies between any devices and strides, converting among float types or among integer types. An 8-bit float goes
/// only to its own type. It is ordered on `stream`; host memory on either side is free to use when it returns.
void copy(const TensorView& to, const TensorView& from, Stream stream = {});

}  // namespace moiety
