// The end of a kernel takes over a microsecond to reach the next, so results are their own flags: the call's first
// kernel blanks the mail, and readers poll until what they need is no longer blank.
#pragma once

#include "backends/cuda/arch/sm80.cuh"
#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/experts/gemv/launches.hpp"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {

/// A NaN that no arithmetic gives, in f32 and in both halves of a 16-bit pair.
inline constexpr std::uint32_t kSentinel = ~0U;

/// A blank is the largest that 16 bits can be.
__device__ __forceinline__ bool has_sentinel_half(const uint4& eight) {
  const std::uint32_t largest = __vmaxu2(__vmaxu2(eight.x, eight.y), __vmaxu2(eight.z, eight.w));
  return max(largest, largest << 16) >= kSentinel << 16;
}

__device__ __forceinline__ void write_sentinel(void* first, int chunk) {
  static_cast<uint4*>(first)[chunk] = {kSentinel, kSentinel, kSentinel, kSentinel};
}

/// A warp repeats `read`, which peeks and returns whether it met a blank. In the end it waits for the previous kernel
/// and takes what is there, so a result that looks blank can only be slow.
template <class Read>
__device__ __forceinline__ void poll(Read read) {
  constexpr int kMaxTries = 512;
#pragma unroll 1
  for (int tries = 0; __any_sync(kAllLanes, read()) && tries <= kMaxTries; ++tries) {
    if (tries == kMaxTries) wait_for_previous_kernel();
  }
}

}  // namespace moiety::cuda
