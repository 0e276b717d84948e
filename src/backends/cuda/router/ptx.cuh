// The router's instructions, all of them sm_80's.
#pragma once

#include "moiety/tensor.hpp"

namespace moiety::cuda::router_ptx {

/// Copies 16 bytes, or writes zeros without reading.
__device__ __forceinline__ void copy_async(uint4* shared, const void* global, bool valid) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(static_cast<unsigned>(__cvta_generic_to_shared(shared))),
      "l"(__cvta_generic_to_global(global)), "r"(valid ? 16 : 0)
      : "memory");
}
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ uint4* dynamic_shared() {
  extern __shared__ uint4 router_tiles[];
  return router_tiles;
}

/// sums[16 x 8] += a[16 x 16] * b[8 x 16]^T
template <DType kType>
__device__ __forceinline__ void mma(float (&sums)[4], uint4 a, uint2 b) {
#define MOIETY_MMA(type)                                                              \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (kType == DType::kF16) {
    MOIETY_MMA("f16");
  } else {
    MOIETY_MMA("bf16");
  }
#undef MOIETY_MMA
}

}  // namespace moiety::cuda::router_ptx
