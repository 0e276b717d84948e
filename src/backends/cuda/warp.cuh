// Small warp-wide and cache operations that every supported GPU has.
#pragma once

#include <cstdint>

namespace moiety::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int first_lane(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ __forceinline__ int last_lane(int value) { return __shfl_sync(kAllLanes, value, kWarpSize - 1); }
/// The shuffle tells the compiler that the value is the same across the warp.
__device__ __forceinline__ int warp_index() { return first_lane(threadIdx.x / kWarpSize); }

__device__ __forceinline__ int inclusive_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

__device__ __forceinline__ void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace moiety::cuda
