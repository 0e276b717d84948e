// Sums and maxima over a whole warp. Every lane gets the same bits.
#pragma once

#include <cmath>

namespace moiety::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ __forceinline__ int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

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

}  // namespace moiety::cuda
