// The scale and the zero point that suit a group of int4 weights best.
#pragma once

#include <span>

#include "moiety/tensor.hpp"

namespace moiety::formats {

/// A code stands for (code - zero) * scale.
struct Grid {
  float scale = 0;
  int zero = 0;
};

/// The least value of `dtype` that is no less than `least`. A smaller scale would clip.
float scale_as(DType dtype, float least);

/// Of the grids that it tries, the one with the least squared error. None of them lets a value err by more than
/// `symmetric` does, which reaches half a step short of the largest magnitude. Scales are values of `dtype`.
Grid search_int4_grid(std::span<const float> values, const Grid& symmetric, DType dtype);

}  // namespace moiety::formats
