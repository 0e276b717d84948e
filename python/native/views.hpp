// Arrays between Python and moiety, without copies.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "gil.hpp"
#include "moiety/tensor.hpp"

namespace moiety::python {

namespace nb = nanobind;

[[noreturn]] void refuse(std::string_view name, const std::string& reason);

/// Python holds a cudaStream_t as a number.
inline Stream to_stream(std::uintptr_t handle) { return {reinterpret_cast<void*>(handle)}; }
inline std::uintptr_t to_number(Stream stream) { return reinterpret_cast<std::uintptr_t>(stream.handle); }

/// A Python array's memory, which may have more axes than a TensorView. It is valid while the array lives.
struct Array {
  static constexpr int kMaxDims = 8;

  Array(nb::handle object, std::string_view name, bool written = false);

  std::span<const std::int64_t> sizes() const { return std::span(shape).first(ndim); }
  TensorView view() const;
  /// With the `leading` axes as one axis of tokens. An array that has only that axis before its `trailing` ones is
  /// taken as it is.
  TensorView by_token(std::span<const std::int64_t> leading, int trailing) const;

  std::string_view name;
  void* data = nullptr;
  DType dtype = DType::kF32;
  Device device;
  int ndim = 0;
  std::array<std::int64_t, kMaxDims> shape{};
  std::array<std::int64_t, kMaxDims> strides{};
};

/// Memory from the allocator of the library that made `array`, which is an `Array` on a GPU.
std::shared_ptr<void> allocate_like(nb::handle array, Device device, std::size_t bytes);

/// moiety's memory on its way to Python. Arrays made from it keep `owner` alive.
struct View {
  TensorView tensor;
  nb::object owner;
};

void bind_views(nb::module_& module);

}  // namespace moiety::python
