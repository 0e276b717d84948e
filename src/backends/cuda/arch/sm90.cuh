// Wrappers of the PTX that needs sm_90a: TMA, its use of mbarriers, and setmaxnreg. wgmma has its own file.
#pragma once

#include <cuda.h>

#include "backends/cuda/arch/sm80.cuh"

namespace moiety::cuda::arch {

/// Arrives at the mbarrier at that address in shared memory.
__device__ __forceinline__ void arrive_if(std::uint32_t barrier, bool wanted) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %1, 0; @wanted mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
          barrier),
      "r"(int{wanted})
      : "memory");
}

/// True in one lane. The whole warp calls it.
__device__ __forceinline__ bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.b32 %0, 1, 0, one; }" : "=r"(elected));
  return elected != 0;
}

/// One thread arrives for several, so that a barrier has the same count whether TMA or cp.async fills the stage.
__device__ __forceinline__ void arrive_times(Barrier& barrier, int count) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(barrier.address()), "r"(count) : "memory");
}
__device__ __forceinline__ void arrive_for_all_lanes(Barrier& barrier) { arrive_times(barrier, 32); }
/// The barrier's present round then also waits until TMA has written this many more bytes.
__device__ __forceinline__ void expect_bytes(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier.address()), "r"(bytes) : "memory");
}

// A load of data that is read `once` asks L2 to evict it first. Other loads carry no hint at all: the hardware merges
// the requests of SMs that read one line at about the same time, but not those with a hint of evict_normal. Without
// that merging, L2's bandwidth bounds a long batch.
#define MOIETY_BULK_LOAD(KIND, OPERANDS, ...)                                                                     \
  asm volatile(                                                                                                   \
      "{ .reg .pred once; .reg .b64 policy; setp.ne.b32 once, %0, 0;"                                             \
      " createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"                                                 \
      " @once cp.async.bulk" KIND ".shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint " OPERANDS \
      ", policy; @!once cp.async.bulk" KIND ".shared::cluster.global.mbarrier::complete_tx::bytes " OPERANDS      \
      "; }" ::"r"(int{once}),                                                                                     \
      "r"(to), "r"(barrier.address()), __VA_ARGS__                                                                \
      : "memory")

__device__ __forceinline__ void tma_load(std::uint32_t to, const CUtensorMap& map, Barrier& barrier, bool once, int c0,
                                         int c1, int c2, int c3, int c4) {
  MOIETY_BULK_LOAD(".tensor.5d", "[%1], [%3, {%4, %5, %6, %7, %8}], [%2]", "l"(&map), "r"(c0), "r"(c1), "r"(c2),
                   "r"(c3), "r"(c4));
}
__device__ __forceinline__ void tma_load(std::uint32_t to, const CUtensorMap& map, Barrier& barrier, bool once, int c0,
                                         int c1, int c2) {
  MOIETY_BULK_LOAD(".tensor.3d", "[%1], [%3, {%4, %5, %6}], [%2]", "l"(&map), "r"(c0), "r"(c1), "r"(c2));
}
__device__ __forceinline__ void bulk_load(std::uint32_t to, const void* from, int bytes, Barrier& barrier, bool once) {
  MOIETY_BULK_LOAD("", "[%1], [%3], %4, [%2]", "l"(from), "r"(bytes));
}
#undef MOIETY_BULK_LOAD

/// Starts a store, as a group of its own.
__device__ __forceinline__ void tma_store(const CUtensorMap& map, std::uint32_t from, int c0, int c1, int c2) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];"
      " cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(from), "r"(c0), "r"(c1), "r"(c2)
      : "memory");
}
/// Until all but the last `Pending` of this thread's stores have read their shared memory.
template <int Pending>
__device__ __forceinline__ void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}
/// Stores four 8x8 matrices. Lane 8 m + i gives the address of row i of matrix m.
__device__ __forceinline__ void store_matrices(std::uint32_t row, const std::uint32_t (&matrices)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(matrices[0]),
               "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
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
