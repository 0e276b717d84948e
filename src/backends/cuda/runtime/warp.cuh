// Sums and maxima over a whole warp. Every lane gets the same bits.
#pragma once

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

/// Orders floats as unsigned integers. Both zeros are equal, NaN is below all numbers, and no float has the key 0.
__device__ __forceinline__ unsigned order_key(float value) {
  if (value != value) return 1;
  const unsigned bits = __float_as_uint(value == 0 ? 0.0F : value);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}
__device__ __forceinline__ float value_of_key(unsigned key) {
  return __uint_as_float(key >> 31 != 0 ? key & 0x7FFFFFFF : ~key);
}

/// NaN only if every lane has NaN.
__device__ __forceinline__ float warp_max(float value) {
  return value_of_key(__reduce_max_sync(kAllLanes, order_key(value)));
}

}  // namespace moiety::cuda
