// Finds NaN and infinity among 16-bit values, at one instruction for each pair.
#pragma once

#include "backends/cuda/arch/sm80.cuh"

namespace moiety::cuda {

/// 0 * x + marks, which stays zero for as long as every x is finite.
template <DType Type>
__device__ __forceinline__ std::uint32_t mark_non_finite(const uint4& values, std::uint32_t marks) {
  for (const std::uint32_t pair : {values.x, values.y, values.z, values.w})
    marks = arch::fma_pairs<Type>(pair, 0, marks);
  return marks;
}

__device__ __forceinline__ bool is_marked(std::uint32_t marks) { return (marks & 0x7FFF7FFF) != 0; }

}  // namespace moiety::cuda
