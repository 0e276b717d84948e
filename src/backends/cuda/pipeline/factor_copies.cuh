// Copies of an adapter's factors into the weight side of a stage. They go by plain strides, so they read any pool.
#pragma once

#include "backends/cuda/pipeline/stages.cuh"

namespace moiety::cuda {

/// One step of K for a shrink's strips of A. Strip i fills the rows that multiplying warp i reads first.
template <class Shape, class Lanes>
__device__ __forceinline__ void copy_a_step(const Work& work, int step, int depth, const Lanes& lanes,
                                            std::uint32_t tile) {
  const int bytes = lanes.bytes_of(depth - step * kStepDepth);
  const int strips = work.strips;
#pragma unroll 4
  for (int index = 0; index < strips; ++index) {
    const StripSource& strip = work.shrunk_strips[index];
    const char* from = strip.matrices[0] + step * ptx::kRowBytes + lanes.chunk * 16;
    const int pitch = strip.pitch;
    const int ranks = strip.ranks;
    const std::uint32_t to = tile + (index / 4 * Shape::kGroupRows + index % 4 * kStripRanks) * ptx::kRowBytes;
#pragma unroll
    for (int first = 0; first < kStripRanks; first += Lanes::kRowsAtOnce) {
      const int rank = first + lanes.first_row;
      ptx::copy16(to + ptx::swizzled(rank, lanes.chunk), from + std::int64_t{rank} * pitch, rank < ranks ? bytes : 0);
    }
  }
}

/// A strip's columns of B, for one block of weight rows. What the strip does not cover is written as zeros.
template <class Shape, class Lanes>
__device__ __forceinline__ void copy_b_strip(const StripSource& strip, const Product& product, int part,
                                             const Lanes& lanes, std::uint32_t tile) {
  static_assert(Lanes::kRowsAtOnce == 8, "a thread has one row in each group of eight");
  const int bytes = min(max(strip.ranks - lanes.chunk % 2 * 8, 0), 8) * 2;
  const bool paired = product.paired;
  const int pitch = strip.pitch;
  const int stride = paired ? 8 : 16;  // features, from one pair of groups to the next
  const std::uint32_t to = tile + ptx::swizzled(lanes.first_row, lanes.chunk);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const char* matrix = strip.matrices[paired ? half : 0];
    const int feature = part * (Shape::kWeightRows / 16) * stride + (paired ? 0 : half * 8) + lanes.first_row;
    const int left = matrix != nullptr ? product.features - feature : 0;
    // A copy of no bytes still takes an address.
    const char* from = left > 0 ? matrix + std::int64_t{feature} * pitch + lanes.chunk % 2 * 16
                                : static_cast<const char*>(product.shrunk);
    const int advance = left > 0 ? stride * pitch : 0;
#pragma unroll
    for (int i = 0; i < Shape::kWeightRows / 16; ++i, from += advance) {
      ptx::copy16(to + (2 * i + half) * 8 * ptx::kRowBytes, from, i * stride < left ? bytes : 0);
    }
  }
}

}  // namespace moiety::cuda
