#include "core/tensor_checks.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/text.hpp"

namespace moiety {
namespace {

std::string expected_text(Shape shape) {
  std::string result;
  for (const std::int64_t size : shape) {
    result += (result.empty() ? "[" : ", ") + (size == kAnySize ? "any" : std::to_string(size));
  }
  return result + "]";
}

// Whether `dtype` will do, and which would.
std::pair<bool, std::string_view> judge(DType dtype, Holds holds) {
  if (holds == Holds::kFloats) return {is_float(dtype), "f32, f16 or bf16"};
  if (holds == Holds::kIds) return {dtype == DType::kI32 || dtype == DType::kI64, "i32 or i64"};
  if (holds == Holds::kScales) return {is_float(dtype) || is_float8(dtype), "f32, f16, bf16, f8_e4m3 or f8_e8m0"};
  const DType only = holds == Holds::kF32   ? DType::kF32
                     : holds == Holds::kI32 ? DType::kI32
                     : holds == Holds::kU8  ? DType::kU8
                                            : DType::kF8E4M3;
  return {dtype == only, name_of(only)};
}

struct ByteRange {
  std::int64_t begin;
  std::int64_t size;
};

// The bytes that the view's axes from `first_axis` on reach.
ByteRange reach(const TensorView& view, int first_axis) {
  ByteRange range{reinterpret_cast<std::intptr_t>(view.data), size_of(view.dtype)};
  for (int axis = first_axis; axis < view.ndim; ++axis) {
    const std::int64_t step = (view.shape[axis] - 1) * view.strides[axis] * size_of(view.dtype);
    range.begin += std::min<std::int64_t>(step, 0);
    range.size += std::abs(step);
  }
  return range;
}

}  // namespace

std::string Name::joined() const {
  std::string result(owner);
  for (const std::string_view piece : {part, field}) {
    if (!piece.empty()) result.append(".").append(piece);
  }
  return result;
}

void check_shape(const Name& name, const TensorView& view, Holds holds, Shape shape) {
  if (!view.defined()) {
    fail(ErrorCode::kInvalidArgument, "{}: expected a tensor of shape {}, got none", name.joined(),
         expected_text(shape));
  }
  const auto fits = [](std::int64_t wanted, std::int64_t size) {
    return wanted == kAnySize ? size >= 0 : size == wanted;
  };
  if (view.ndim != std::ssize(shape) || !std::equal(shape.begin(), shape.end(), view.shape.begin(), fits)) {
    fail(ErrorCode::kInvalidArgument, "{}: expected shape {}, got {}", name.joined(), expected_text(shape),
         view.ndim > TensorView::kMaxDims ? text("{} axes", view.ndim) : shape_text(view));
  }
  if (const auto [accepted, expected] = judge(view.dtype, holds); !accepted) {
    fail(ErrorCode::kInvalidArgument, "{}: expected {}, got {}", name.joined(), expected, name_of(view.dtype));
  }
}

void check_address(const Name& name, const TensorView& view) {
  if (view.data == nullptr && view.elements() > 0) {
    fail(ErrorCode::kInvalidArgument, "{}: its shape is {}, but its address is null", name.joined(), shape_text(view));
  }
  if (reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) != 0) {
    fail(ErrorCode::kInvalidArgument, "{}: its address {} is not aligned for {}", name.joined(), view.data,
         name_of(view.dtype));
  }
}

void check_tensor(const Name& name, const TensorView& view, Holds holds, Device device, Shape shape) {
  check_shape(name, view, holds, shape);
  if (view.device != device) {
    fail(ErrorCode::kInvalidArgument, "{}: it is on {}, but the layer is on {}", name.joined(), view.device.name(),
         device.name());
  }
  check_address(name, view);
}

void check_optional(const Name& name, const TensorView& view, Holds holds, Device device, Shape shape) {
  if (view.defined()) check_tensor(name, view, holds, device, shape);
}

void check_writable(const Name& name, const TensorView& view, Holds holds, Device device, Shape shape) {
  check_tensor(name, view, holds, device, shape);
  for (int axis = 0; axis < view.ndim; ++axis) {
    if (view.strides[axis] == 0 && view.shape[axis] > 1 && view.elements() > 0) {
      fail(ErrorCode::kInvalidArgument, "{}: cannot be written, as axis {} of its shape {} has a stride of 0",
           name.joined(), axis, shape_text(view));
    }
  }
}

void check_range(const Name& name, std::int64_t value, std::int64_t lowest, std::int64_t highest) {
  if (value < lowest || value > highest) {
    fail(ErrorCode::kInvalidArgument, "{}: expected {} to {}, got {}", name.joined(), lowest, highest, value);
  }
}

bool may_overlap(const TensorView& first, const TensorView& second) {
  if (first.elements() == 0 || second.elements() == 0) return false;
  const ByteRange a = reach(first, 0);
  const ByteRange b = reach(second, 0);
  if (a.begin + a.size <= b.begin || b.begin + b.size <= a.begin) return false;
  // Different columns of one buffer interleave without touching.
  const std::int64_t pitch = first.strides[0] * size_of(first.dtype);
  if (pitch <= 0 || pitch != second.strides[0] * size_of(second.dtype)) return true;
  const ByteRange row_a = reach(first, 1);
  const ByteRange row_b = reach(second, 1);
  const std::int64_t gap = ((row_b.begin - row_a.begin) % pitch + pitch) % pitch;
  return gap < row_a.size || gap + row_b.size > pitch;
}

}  // namespace moiety
