// Loads through L1, for an address that came from a table: the compiler cannot tell that it lies in global memory. They
// are volatile, so one that stands before wait_for_previous_kernel() is not put off until after it.
#pragma once

namespace moiety::cuda::arch {

__device__ __forceinline__ uint2 load8_cached(const void* from) {
  uint2 bits;
  asm volatile("ld.global.ca.v2.b32 {%0, %1}, [%2];" : "=r"(bits.x), "=r"(bits.y) : "l"(from));
  return bits;
}

__device__ __forceinline__ uint4 load16_cached(const void* from) {
  uint4 bits;
  asm volatile("ld.global.ca.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(from));
  return bits;
}

}  // namespace moiety::cuda::arch
