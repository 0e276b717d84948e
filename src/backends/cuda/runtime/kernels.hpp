// The runtime's kernels. They run on the current device, allocate nothing and can be captured.
#pragma once

#include <cstdint>
#include <span>

#include "core/runtime.hpp"

namespace moiety::cuda {

/// Both sides are memory that the device can address. The transfers run at once, so none may write another's memory.
void launch_copy(std::span<const Transfer> transfers, Stream stream);
/// Sets `found[i]` to 1 if tensor i has a value that is not finite as `dtype`.
void launch_find_non_finite(std::span<const TensorView> tensors, DType dtype, std::uint8_t* found, Stream stream);
void launch_patch(std::span<const Patch> patches, Stream stream);

}  // namespace moiety::cuda
