// Operations over a whole warp, and cache hints. After a sum or a maximum every lane has the same bits.
#pragma once

#include <cmath>

namespace moiety::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ __forceinline__ int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }
__device__ __forceinline__ int from_lane(int lane, int value) { return __shfl_sync(kAllLanes, value, lane); }
/// Also tells the compiler that a value is the same across the warp.
__device__ __forceinline__ int first_lane(int value) { return from_lane(0, value); }
__device__ __forceinline__ int last_lane(int value) { return from_lane(kWarpSize - 1, value); }

__device__ __forceinline__ int inclusive_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = __fadd_rn(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

/// Orders floats as unsigned integers. Both zeros are equal, NaN counts as -infinity, and no float has the key 0.
__device__ __forceinline__ unsigned order_key(float value) {
  const unsigned bits = __float_as_uint(value == 0 ? 0.0F : fmaxf(value, -INFINITY));
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}
__device__ __forceinline__ float value_of_key(unsigned key) {
  return __uint_as_float(key >> 31 != 0 ? key & 0x7FFFFFFF : ~key);
}

__device__ __forceinline__ float warp_max(float value) {
  return value_of_key(__reduce_max_sync(kAllLanes, order_key(value)));
}

// These are hints, which never fault. A prefetch to L2 is safe even while an earlier kernel writes there, since every
// write goes to L2. One to L1 is not: it could leave a stale copy, so it must come after the wait for the writer.
__device__ __forceinline__ void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace moiety::cuda
