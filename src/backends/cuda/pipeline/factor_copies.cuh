// Copies of an adapter's factors into the weight side of a stage. They go by plain strides, so they read any pool.
#pragma once

#include "backends/cuda/pipeline/stages.cuh"

namespace moiety::cuda {

/// A shrink's strips of A. A slice takes only the room of its strips, so a stage may hold many.
template <class Shape>
class ACopier {
 public:
  using Lanes = CopyLanes<Shape::kWeightWarps>;

  __device__ __forceinline__ ACopier(const Product& product, const Work& work, const Lanes& lanes)
      : work_(work), lanes_(lanes), strips_(work.strips), depth_(product.depth) {}

  __device__ __forceinline__ void operator()(const Stages<Shape>& stages, int first_slice, int slices) const {
    const int slice_pitch = strips_ * kStripSliceBytes;
#pragma unroll 1
    for (int index = 0; index < strips_; ++index) {
      const StripSource& strip = work_.shrunk_strips[index];
      const int pitch = strip.pitch;
      const int ranks = strip.ranks - lanes_.first_row;
      const char* from =
          strip.matrices[0] + std::int64_t{lanes_.first_row} * pitch + first_slice * kSliceRowBytes + lanes_.chunk * 16;
      const auto copy_slice = [&](int slice, auto copy) {
        const std::uint32_t to = stages.weights() + slice * slice_pitch + index * kStripSliceBytes;
#pragma unroll
        for (int row = 0; row < kStripRanks; row += Lanes::kRowsAtOnce) {
          copy(to + lanes_.place(row), from + row * pitch + slice * kSliceRowBytes, row < ranks);
        }
      };
      lanes_.copy_slices(slices, depth_ - first_slice * kSliceDepth, copy_slice);
    }
    stages.full().arrive_after_copies();
  }

 private:
  const Work& work_;
  const Lanes& lanes_;
  const int strips_;
  const int depth_;
};

/// Fills this thread's chunk in every row of a multiply's weights. `sources` are where that chunk is in the first row
/// of each matrix, or null. What lies past the matrix or past `bytes` is written as zeros.
template <class Shape, class Lanes>
__device__ __forceinline__ void copy_weight_rows(const char* const (&sources)[2], int pitch, int bytes,
                                                 const Product& product, int first_group, int groups,
                                                 const Lanes& lanes, std::uint32_t tile) {
  constexpr int kSixteens = Shape::kGroupRows / 16;
  const bool paired = product.paired;
  const int stride = paired ? 8 : 16;  // features, from one sixteen rows of the tile to the next
#pragma unroll
  for (int row = 0; row < 16; row += Lanes::kRowsAtOnce) {
    const char* matrix = paired && row >= 8 ? sources[1] : sources[0];
    const int feature = first_group * kSixteens * stride + (paired ? row % 8 : row) + lanes.first_row;
    const int left = matrix != nullptr && bytes != 0 ? product.features - feature : 0;
    // A copy of no bytes still takes an address.
    const char* from = left > 0 ? matrix + std::int64_t{feature} * pitch : static_cast<const char*>(product.shrunk);
    const int advance = left > 0 ? pitch : 0;
    const std::uint32_t to = tile + lanes.place(row);
    const auto source = [&](int i) { return from + std::int64_t{i * stride} * advance; };
    if (bytes % 16 == 0) {
#pragma unroll 1
      for (int first = 0; first < groups * kSixteens; first += kSixteens) {
#pragma unroll
        for (int i = first; i < first + kSixteens; ++i) {
          ptx::copy16(to + i * 16 * kSliceRowBytes, source(i), i * stride < left);
        }
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < groups * kSixteens; ++i)
        ptx::copy_first(to + i * 16 * kSliceRowBytes, source(i), i * stride < left ? bytes : 0);
    }
  }
}

/// A strip's columns of B.
template <class Shape, class Lanes>
__device__ __forceinline__ void copy_b_strip(const StripSource& strip, const Product& product, const Work& work,
                                             const Lanes& lanes, std::uint32_t tile) {
  const int half = lanes.chunk % 2;
  const auto source = [&](const char* matrix) { return matrix != nullptr ? matrix + half * 16 : nullptr; };
  copy_weight_rows<Shape>({source(strip.matrices[0]), source(strip.matrices[1])}, strip.pitch,
                          min(max(strip.ranks - half * 8, 0), 8) * 2, product, work.first_group, work.groups, lanes,
                          tile);
}

}  // namespace moiety::cuda
