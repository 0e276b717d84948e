#pragma once

#include <cstdint>
#include <span>

#include "moiety/tensor.hpp"

namespace moiety {

/// A copy of `values` on `device`. It waits for the copy, so any stream may read the result.
inline Tensor upload(std::span<const std::int32_t> values, Device device) {
  Tensor tensor(DType::kI32, device, {std::ssize(values)});
  copy(tensor, TensorView::contiguous(values.data(), DType::kI32, {}, {std::ssize(values)}));
  synchronize(device);
  return tensor;
}

}  // namespace moiety
