// The order in which to walk a strided copy.
#pragma once

#include "core/runtime.hpp"

namespace moiety {

/// The same transfer with the fewest axes, ordered by the strides of its side `leader`, the smallest last.
Transfer simplified(const Transfer& transfer, TensorView Transfer::*leader);

/// The axis whose entries lie closest together; the last one if it is as good as any.
int fastest_axis(const TensorView& view);

}  // namespace moiety
