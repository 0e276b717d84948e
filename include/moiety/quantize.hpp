// Quantising weights, for a model that does not fit otherwise.
#pragma once

#include <cstdint>

#include "moiety/config.hpp"

namespace moiety {

struct QuantizeOptions {
  WeightFormat format = WeightFormat::kInt4;  ///< int4, int8 or FP8
  /// How many inputs share a scale: a multiple of 32, or 0 for a whole row. FP8 has square blocks of this size.
  /// -1 is 32 for int4, and 128 for the others.
  std::int64_t group_size = -1;
};

struct QuantizedProjection {
  Projection projection;  ///< views of the tensors below
  Tensor weight;
  Tensor scales;
  Tensor zeros;  ///< of int4, unless all are 8
};

/// Rounds `weight`, [E, out, in] of any float type, to the nearest codes. For int4 it searches for each group's scale
/// and zero point; the other formats are symmetric. The result is on the same device, and its `dtype()` is the
/// weight's. Throws if a value is not finite. Waits for `stream`.
QuantizedProjection quantize(const TensorView& weight, const QuantizeOptions& options = {}, Stream stream = {});

}  // namespace moiety
