// Wrappers of the PTX that needs sm_90a: TMA, its use of mbarriers, and setmaxnreg. wgmma has its own file.
#pragma once

#include <cuda.h>

#include "backends/cuda/arch/sm80.cuh"

namespace moiety::cuda::arch {

/// One thread arrives 32 times, so that a barrier has the same count whether TMA or a warp's cp.async fills the stage.
__device__ __forceinline__ void arrive_for_all_lanes(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], 32;" ::"r"(barrier.address()) : "memory");
}
/// The barrier's present round then also waits until TMA has written this many more bytes.
__device__ __forceinline__ void expect_bytes(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier.address()), "r"(bytes) : "memory");
}

/// A cache policy for data that is read `once`, or else for ordinary data.
__device__ __forceinline__ std::uint64_t cache_policy(bool once) {
  std::uint64_t evict_first;
  std::uint64_t normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(evict_first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return once ? evict_first : normal;
}

__device__ __forceinline__ void tma_load(std::uint32_t to, const CUtensorMap& map, Barrier& barrier,
                                         std::uint64_t policy, int c0, int c1, int c2, int c3, int c4) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%4, %5, %6, %7, %8}], [%2], %3;" ::"r"(to),
      "l"(&map), "r"(barrier.address()), "l"(policy), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4)
      : "memory");
}
__device__ __forceinline__ void bulk_load(std::uint32_t to, const void* from, int bytes, Barrier& barrier,
                                          std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier.address()), "l"(policy)
      : "memory");
}
__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

/// Every warp of a warpgroup calls one of these together. Allocating waits until other warpgroups have released enough.
template <int Registers>
__device__ __forceinline__ void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
__device__ __forceinline__ void allocate_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace moiety::cuda::arch
