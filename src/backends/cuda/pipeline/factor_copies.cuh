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
#pragma unroll 2
    for (int index = 0; index < strips_; ++index) {
      const StripSource& strip = work_.shrunk_strips[index];
      const int pitch = strip.pitch;
      const int ranks = strip.ranks - lanes_.first_row;
      const char* from =
          strip.matrices[0] + std::int64_t{lanes_.first_row} * pitch + first_slice * kSliceRowBytes + lanes_.chunk * 16;
      for_each_slice(slices, [&](int slice) {
        const std::uint32_t to = stages.weights() + (slice * strips_ + index) * kStripSliceBytes;
        const int bytes = lanes_.bytes_of(depth_ - (first_slice + slice) * kSliceDepth);
#pragma unroll
        for (int row = 0; row < kStripRanks; row += Lanes::kRowsAtOnce) {
          ptx::copy16(to + lanes_.place(row), from + row * pitch + slice * kSliceRowBytes, row < ranks ? bytes : 0);
        }
      });
    }
    stages.full().arrive_after_copies();
  }

 private:
  const Work& work_;
  const Lanes& lanes_;
  const int strips_;
  const int depth_;
};

/// Fills this thread's chunk in every row of a block of weights. `sources` are where that chunk is in the first row of
/// each matrix, or null. What lies past the matrix or past `bytes` is written as zeros.
template <class Shape, class Lanes>
__device__ __forceinline__ void copy_weight_rows(const char* const (&sources)[2], int pitch, int bytes,
                                                 const Product& product, int part, const Lanes& lanes,
                                                 std::uint32_t tile) {
  const bool paired = product.paired;
  const int stride = paired ? 8 : 16;  // features, from one sixteen rows of the tile to the next
#pragma unroll
  for (int row = 0; row < 16; row += Lanes::kRowsAtOnce) {
    const char* matrix = paired && row >= 8 ? sources[1] : sources[0];
    const int feature = part * (Shape::kWeightRows / 16) * stride + (paired ? row % 8 : row) + lanes.first_row;
    const int left = matrix != nullptr ? product.features - feature : 0;
    // A copy of no bytes still takes an address.
    const char* from = left > 0 ? matrix + std::int64_t{feature} * pitch : static_cast<const char*>(product.shrunk);
    const std::int64_t advance = left > 0 ? std::int64_t{stride} * pitch : 0;
    const std::uint32_t to = tile + lanes.place(row);
#pragma unroll
    for (int i = 0; i < Shape::kWeightRows / 16; ++i, from += advance) {
      ptx::copy16(to + i * 16 * kSliceRowBytes, from, i * stride < left ? bytes : 0);
    }
  }
}

/// A strip's columns of B, for one block of weight rows.
template <class Shape, class Lanes>
__device__ __forceinline__ void copy_b_strip(const StripSource& strip, const Product& product, int part,
                                             const Lanes& lanes, std::uint32_t tile) {
  const int half = lanes.chunk % 2;
  const auto source = [&](const char* matrix) { return matrix != nullptr ? matrix + half * 16 : nullptr; };
  copy_weight_rows<Shape>({source(strip.matrices[0]), source(strip.matrices[1])}, strip.pitch,
                          min(max(strip.ranks - half * 8, 0), 8) * 2, product, part, lanes, tile);
}

}  // namespace moiety::cuda
