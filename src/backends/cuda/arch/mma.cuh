// The warp's tensor-core instructions, mma.sync and ldmatrix. They need only sm_80.
#pragma once

#include <cstdint>

#include "moiety/tensor.hpp"

namespace moiety::cuda::arch {

/// sums[16 x 8] += a[16 x 16] b[8 x 16]^T. A thread holds four sums.
template <DType Type>
__device__ __forceinline__ void mma(float* sums, uint4 a, uint2 b) {
#define MOIETY_MMA(type)                                                              \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (Type == DType::kF16) {
    MOIETY_MMA("f16");
  } else {
    MOIETY_MMA("bf16");
  }
#undef MOIETY_MMA
}

__device__ __forceinline__ uint4 as_operand(const std::uint32_t (&a)[4]) { return {a[0], a[1], a[2], a[3]}; }

/// Loads four 8x8 matrices from shared memory. Lane 8m + i gives the address of row i of matrix m.
__device__ __forceinline__ uint4 load_matrices(std::uint32_t row) {
  uint4 matrices;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices.x), "=r"(matrices.y), "=r"(matrices.z), "=r"(matrices.w)
               : "r"(row)
               : "memory");
  return matrices;
}

__device__ __forceinline__ uint4 load_transposed_matrices(std::uint32_t row) {
  uint4 matrices;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices.x), "=r"(matrices.y), "=r"(matrices.z), "=r"(matrices.w)
               : "r"(row)
               : "memory");
  return matrices;
}

}  // namespace moiety::cuda::arch
