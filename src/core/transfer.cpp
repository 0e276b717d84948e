#include "core/transfer.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>

namespace moiety {
namespace {

// An axis that repeats has no neighbours in memory, so it counts as the slowest.
std::int64_t distance(std::int64_t stride) {
  return stride == 0 ? std::numeric_limits<std::int64_t>::max() : std::abs(stride);
}

}  // namespace

Transfer simplified(const Transfer& transfer, TensorView Transfer::*leader) {
  const TensorView& leading = transfer.*leader;
  std::array<int, TensorView::kMaxDims> order{0, 1, 2, 3};
  // An insertion sort is stable without allocating.
  const auto slower = [&](int a, int b) { return distance(leading.strides[a]) > distance(leading.strides[b]); };
  for (auto next = order.begin(); next != order.begin() + leading.ndim; ++next) {
    std::rotate(std::upper_bound(order.begin(), next, *next, slower), next, next + 1);
  }

  Transfer result = transfer;
  auto& [to, from] = result;
  if (is_float8(to.dtype)) to.dtype = from.dtype = DType::kU8;  // they move as bytes
  to.shape = to.strides = from.strides = {1};
  int count = 0;
  for (const int axis : std::span(order).first(leading.ndim)) {
    const std::int64_t size = leading.shape[axis];
    const std::int64_t to_stride = transfer.to.strides[axis];
    const std::int64_t from_stride = transfer.from.strides[axis];
    if (size == 1) continue;
    if (count > 0 && to.strides[count - 1] == size * to_stride && from.strides[count - 1] == size * from_stride) {
      to.shape[count - 1] *= size;
    } else {
      to.shape[count++] = size;
    }
    to.strides[count - 1] = to_stride;
    from.strides[count - 1] = from_stride;
  }
  to.ndim = from.ndim = std::max(count, 1);
  from.shape = to.shape;
  return result;
}

int fastest_axis(const TensorView& view) {
  int fastest = view.ndim - 1;
  for (int axis = 0; axis < view.ndim - 1; ++axis) {
    if (distance(view.strides[axis]) < distance(view.strides[fastest])) fastest = axis;
  }
  return fastest;
}

}  // namespace moiety
