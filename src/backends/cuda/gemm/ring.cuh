// A ring buffer in shared memory, through which some warps of a block hand data to others.
#pragma once

#include "backends/cuda/arch/sm80.cuh"
#include "backends/cuda/arch/warp.cuh"

namespace moiety::cuda {

/// A warp's position in a ring. The parity flips with each lap.
template <int Size>
struct Cursor {
  int index = 0;
  int parity = 0;

  __device__ __forceinline__ void advance() {
    if (++index == Size) {
      index = 0;
      parity ^= 1;
    }
  }
};

/// Each entry has two mbarriers. Writers arrive at `full` once they have written it, and readers wait there. Readers
/// arrive at `empty` once they have read it, and writers wait there before they write it again. A writer waits for the
/// readers' previous lap, so on its first lap it passes at once.
template <int Size>
struct RingBarriers {
  arch::Barrier full[Size];
  arch::Barrier empty[Size];

  __device__ void init(int writers, int readers) {
    for (int i = lane_index(); i < Size; i += kWarpSize) {
      full[i].init(writers);
      empty[i].init(readers);
    }
  }
  __device__ __forceinline__ void wait_until_full(Cursor<Size> at) { full[at.index].wait(at.parity); }
  __device__ __forceinline__ void wait_until_empty(Cursor<Size> at) { empty[at.index].wait(at.parity ^ 1); }
};

}  // namespace moiety::cuda
