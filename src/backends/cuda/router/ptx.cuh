// The router's instructions, all of them sm_80's.
#pragma once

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

}  // namespace moiety::cuda::router_ptx
