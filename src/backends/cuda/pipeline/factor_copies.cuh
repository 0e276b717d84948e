// Copies of an adapter's factors into the weight side of a stage. They go by plain strides, so they read any pool.
#pragma once

#include "backends/cuda/pipeline/stages.cuh"

namespace moiety::cuda {

/// A shrink's strips of A. Strip i fills the rows that multiplying warp i reads first.
template <class Shape, class Lanes>
class ACopier {
 public:
  __device__ __forceinline__ ACopier(const Work& work, const Lanes& lanes) : lanes_(lanes), strips_(work.strips) {
#pragma unroll
    for (int index = 0; index < Shape::kShrinkStrips; ++index) {
      const StripSource& strip = work.shrunk_strips[index];
      rows_[index] = strip.matrices[0] + std::int64_t{lanes.first_row} * strip.pitch + lanes.chunk * 16;
      half_pitches_[index] = 8 * strip.pitch;
      present_ |= ((lanes.first_row < strip.ranks ? 1 : 0) | (lanes.first_row + 8 < strip.ranks ? 2 : 0)) << 2 * index;
    }
  }

  /// Copies one step, of which `left` elements of K remain.
  __device__ __forceinline__ void copy(int left, std::uint32_t tile) {
    static_assert(Lanes::kRowsAtOnce == 8, "a thread has one row in each half of a strip");
    const std::uint32_t first = tile + ptx::swizzled(lanes_.first_row, lanes_.chunk);
#pragma unroll
    for (int index = 0; index < Shape::kShrinkStrips; ++index) {
      if (index >= strips_) break;
#pragma unroll
      for (int i = 0; i < 2 * Shape::kSlices; ++i) {
        const int half = i % 2;
        const int slice = i / 2;
        const int row = slice * Shape::kWeightRows + index / 4 * Shape::kGroupRows + index % 4 * kStripRanks + half * 8;
        ptx::copy16(first + row * ptx::kRowBytes, rows_[index] + half * half_pitches_[index] + slice * ptx::kRowBytes,
                    (present_ >> (2 * index + half) & 1) != 0 ? lanes_.bytes_of(left - slice * kSliceDepth) : 0);
      }
      rows_[index] += Shape::kSlices * ptx::kRowBytes;
    }
  }

 private:
  const Lanes& lanes_;
  const int strips_;
  const char* rows_[Shape::kShrinkStrips];
  std::uint32_t half_pitches_[Shape::kShrinkStrips];
  unsigned present_ = 0;  // a bit for each of this thread's rows that the adapter has
};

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
