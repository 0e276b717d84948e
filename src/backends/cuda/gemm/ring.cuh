#pragma once

#include "backends/cuda/arch/sm80.cuh"
#include "backends/cuda/arch/warp.cuh"

namespace moiety::cuda {

/// A warp's place in a ring.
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
