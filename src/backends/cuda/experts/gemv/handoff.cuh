// How the GEMV path's kernels hand each other results without waiting for each other's end, which takes over a
// microsecond to reach the next kernel.
//
// Each result is its own flag. The call's first kernel fills the buffers with a sentinel, and fences before it lets the
// second start (teams.cuh). A writer then replaces each value once, with a relaxed store, and a reader polls with
// relaxed loads until none of the values that it needs is the sentinel. No value stands for any other, so neither side
// needs a fence.
//
// Polling cannot deadlock. A kernel starts only after every block of the one before it has, so the writer is running.
#pragma once

#include "backends/cuda/arch/sm80.cuh"
#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/experts/gemv/launches.hpp"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {

/// A NaN that no arithmetic gives, in f32 and in both halves of a 16-bit pair.
inline constexpr std::uint32_t kSentinel = ~0U;

/// Whether any of eight 16-bit values is the sentinel, which is the largest that 16 bits can be.
__device__ __forceinline__ bool has_sentinel_half(const uint4& eight) {
  const std::uint32_t largest = __vmaxu2(__vmaxu2(eight.x, eight.y), __vmaxu2(eight.z, eight.w));
  return max(largest, largest << 16) >= kSentinel << 16;
}

__device__ __forceinline__ void write_sentinel(void* first, int chunk) {
  static_cast<uint4*>(first)[chunk] = {kSentinel, kSentinel, kSentinel, kSentinel};
}

/// A warp repeats `read`, which loads its values and returns whether one was the sentinel. After many tries it waits
/// for the previous kernel to end, and takes what is there then. So a true result that has the sentinel's bits is only
/// slow.
template <class Read>
__device__ __forceinline__ void poll(Read read) {
  constexpr int kMaxTries = 512;
#pragma unroll 1
  for (int tries = 0; __any_sync(kAllLanes, read()) && tries <= kMaxTries; ++tries) {
    if (tries == kMaxTries) wait_for_previous_kernel();
  }
}

}  // namespace moiety::cuda
