#pragma once

#include "backends/cuda/plan/plan.hpp"
#include "backends/cuda/runtime/warp.cuh"

namespace moiety::cuda {

/// One thread's share, of `threads` that fetch for an expert.
__device__ __forceinline__ void fetch_head_start(const HeadStart& head, int expert, unsigned thread, unsigned threads) {
  constexpr unsigned kPieceBytes = 64;
  const unsigned pieces = head.row_bytes / kPieceBytes;
#pragma unroll 1
  for (unsigned i = thread; i < head.rows * pieces; i += threads) {
    const std::int64_t offset = expert * head.weights.expert_pitch + std::int64_t{i / pieces} * head.weights.row_pitch +
                                i % pieces * kPieceBytes;
    prefetch_to_l2(head.weights.matrices[0] + offset);
    if (head.matrices == 2) prefetch_to_l2(head.weights.matrices[1] + offset);
  }
}

}  // namespace moiety::cuda
