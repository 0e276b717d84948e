// From a row of inputs to its `TransformedInput`, eight values at a time.
#pragma once

#include "backends/cuda/params/packed_tiles.hpp"

namespace moiety::cuda {

/// The values of `row` at eight 16-bit `columns`, for act-order.
__device__ __forceinline__ uint4 gather_eight(const void* row, uint4 columns) {
  const auto one = [&](std::uint32_t column) -> std::uint32_t {
    return column == kNoColumn ? 0 : static_cast<const std::uint16_t*>(row)[column];
  };
  const auto two = [&](std::uint32_t both) { return one(both & 0xFFFF) | one(both >> 16) << 16; };
  return {two(columns.x), two(columns.y), two(columns.z), two(columns.w)};
}

/// A row has one scale. It needs no more, since E4M3's normal numbers span 2^15, and it must not share one, since a
/// token's bits may not depend on other rows.
__device__ __forceinline__ float e4m3_scale(float largest) { return fmaxf(largest / 448, 0x1p-120F); }

__device__ __forceinline__ std::uint32_t four_to_e4m3(const float* values, float factor) {
  std::uint16_t halves[2] = {};
  // Only the Hopper kernel takes FP8 activations.
#if __CUDA_ARCH__ >= 890
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(halves[i])
        : "f"(values[2 * i + 1] * factor), "f"(values[2 * i] * factor));
  }
#endif
  return halves[0] | std::uint32_t{halves[1]} << 16;
}

__device__ __forceinline__ uint2 eight_to_e4m3(const float (&values)[8], float factor) {
  return {four_to_e4m3(values, factor), four_to_e4m3(values + 4, factor)};
}

}  // namespace moiety::cuda
