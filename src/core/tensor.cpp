#include "moiety/tensor.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/runtime.hpp"
#include "core/text.hpp"

namespace moiety {
namespace {

void check_axis(const TensorView& view, int axis) {
  if (axis < 0 || axis >= view.ndim) {
    fail(ErrorCode::kInvalidArgument, "a tensor of shape {} has no axis {}", shape_text(view), axis);
  }
}

TensorView with_axis(TensorView view, int axis, std::int64_t size, std::int64_t stride) {
  if (view.ndim == TensorView::kMaxDims || axis < 0 || axis > view.ndim) {
    fail(ErrorCode::kInvalidArgument, "cannot insert axis {} into a tensor of shape {}", axis, shape_text(view));
  }
  for (int i = view.ndim++; i > axis; --i) {
    view.shape[i] = view.shape[i - 1];
    view.strides[i] = view.strides[i - 1];
  }
  view.shape[axis] = size;
  view.strides[axis] = stride;
  return view;
}

}  // namespace

TensorView TensorView::contiguous(const void* data, DType dtype, Device device, std::span<const std::int64_t> shape) {
  if (shape.empty() || shape.size() > kMaxDims) {
    fail(ErrorCode::kInvalidArgument, "a tensor has 1 to {} axes, not {}", kMaxDims, shape.size());
  }
  TensorView view{.data = const_cast<void*>(data), .dtype = dtype, .device = device};
  view.ndim = static_cast<int>(shape.size());
  std::copy(shape.begin(), shape.end(), view.shape.begin());
  std::int64_t stride = 1;
  for (int axis = view.ndim - 1; axis >= 0; --axis) {
    const std::int64_t size = std::max<std::int64_t>(shape[axis], 1);
    if (shape[axis] < 0 || size > std::numeric_limits<std::int64_t>::max() / size_of(dtype) / stride) {
      fail(ErrorCode::kInvalidArgument, "no tensor can have the shape {}", shape_text(view));
    }
    view.strides[axis] = stride;
    stride *= size;
  }
  return view;
}

TensorView TensorView::contiguous(const void* data, DType dtype, Device device,
                                  std::initializer_list<std::int64_t> shape) {
  return contiguous(data, dtype, device, std::span(shape.begin(), shape.size()));
}

std::int64_t TensorView::elements() const {
  std::int64_t count = defined() ? 1 : 0;
  for (int axis = 0; axis < ndim; ++axis) count *= shape[axis];
  return count;
}

bool TensorView::is_contiguous() const {
  std::int64_t stride = 1;
  for (int axis = ndim - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != stride) return elements() == 0;
    stride *= shape[axis];
  }
  return true;
}

TensorView TensorView::select(int axis, std::int64_t index) const {
  TensorView view = slice(axis, index, 1);
  if (ndim == 1) return view;
  for (int i = axis; i + 1 < ndim; ++i) {
    view.shape[i] = shape[i + 1];
    view.strides[i] = strides[i + 1];
  }
  --view.ndim;
  view.shape[view.ndim] = view.strides[view.ndim] = 0;
  return view;
}

TensorView TensorView::slice(int axis, std::int64_t begin, std::int64_t count, std::int64_t step) const {
  check_axis(*this, axis);
  if (begin < 0 || count < 0 || step < 1 || (count > 0 && begin + (count - 1) * step >= shape[axis])) {
    fail(ErrorCode::kInvalidArgument, "{} entries from {} in steps of {} do not fit axis {} of shape {}", count, begin,
         step, axis, shape_text(*this));
  }
  TensorView view = *this;
  if (data != nullptr) view.data = static_cast<std::byte*>(data) + begin * strides[axis] * size_of(dtype);
  view.shape[axis] = count;
  view.strides[axis] *= step;
  return view;
}

TensorView TensorView::transpose(int first_axis, int second_axis) const {
  check_axis(*this, first_axis);
  check_axis(*this, second_axis);
  TensorView view = *this;
  std::swap(view.shape[first_axis], view.shape[second_axis]);
  std::swap(view.strides[first_axis], view.strides[second_axis]);
  return view;
}

TensorView TensorView::repeat(int axis, std::int64_t count) const { return with_axis(*this, axis, count, 0); }

TensorView TensorView::split(int axis, std::int64_t outer) const {
  check_axis(*this, axis);
  if (outer < 1 || shape[axis] % outer != 0) {
    fail(ErrorCode::kInvalidArgument, "axis {} of shape {} does not split into {}", axis, shape_text(*this), outer);
  }
  TensorView view = *this;
  view.shape[axis] /= outer;
  return with_axis(view, axis, outer, view.shape[axis] * strides[axis]);
}

Tensor::Tensor(DType dtype, Device device, std::span<const std::int64_t> shape)
    : view_(TensorView::contiguous(nullptr, dtype, device, shape)) {
  const Runtime& runtime = runtime_of(device);
  view_.data = runtime.allocate(std::max<std::size_t>(bytes(), 1));
  memory_ = std::shared_ptr<void>(view_.data, [&runtime](void* memory) { runtime.release(memory); });
}

Tensor::Tensor(DType dtype, Device device, std::initializer_list<std::int64_t> shape)
    : Tensor(dtype, device, std::span(shape.begin(), shape.size())) {}

void copy(const TensorView& to, const TensorView& from, Stream stream) {
  if (to.ndim != from.ndim || !std::equal(to.shape.begin(), to.shape.begin() + to.ndim, from.shape.begin())) {
    fail(ErrorCode::kInvalidArgument, "copy: cannot copy shape {} to shape {}", shape_text(from), shape_text(to));
  }
  const bool as_bytes = is_float8(to.dtype) || is_float8(from.dtype);
  if (as_bytes ? to.dtype != from.dtype : is_float(to.dtype) != is_float(from.dtype)) {
    fail(ErrorCode::kInvalidArgument, "copy: cannot convert {} to {}", name_of(from.dtype), name_of(to.dtype));
  }
  if (to.elements() == 0) return;
  const Transfer transfer{to, from};
  runtime_of(to.device.kind == DeviceKind::kCpu ? from.device : to.device).copy({&transfer, 1}, stream);
}

}  // namespace moiety
