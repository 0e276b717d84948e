// Keeps an adapter that has turned to NaN or infinity from harming the other tokens of its tile.
//
// An expand multiplies a strip of B by all of the tile's tokens, with zeros in place of other adapters' tokens. That
// adds exactly nothing to them, unless B is not finite: 0 * NaN is NaN. So where B is the caller's memory, each warp
// looks at its own rows of a stage before it multiplies them. It replaces what is not finite by zeros, and sets the
// sums of that adapter's own tokens to NaN.
#pragma once

#include "backends/cuda/gemm/accumulators.cuh"
#include "backends/cuda/gemm/pipeline.cuh"

namespace moiety::cuda {

template <class Shape, DType Type>
class BScreen {
 public:
  /// `weights` is the warpgroup's part of the stage's first slice, and `slice_pitch` the bytes to the next.
  __device__ __forceinline__ BScreen(std::uint8_t* weights, int slice_pitch, int warp)
      : chunks_(reinterpret_cast<uint4*>(weights + warp % 4 * kWarpBytes) + lane_index()),
        slice_pitch_(slice_pitch / 16) {}

  __device__ __forceinline__ bool is_finite(int slices) const {
    std::uint32_t marks = 0;
    for_each_slice(slices, [&](int slice) {
#pragma unroll
      for (int i = 0; i < kChunksPerLane; ++i) marks = mark(chunk(slice, i), marks);
    });
    return !__any_sync(kAllLanes, is_marked(marks));
  }

  /// `strips` begins with the first strip of the stage.
  __device__ __forceinline__ void quarantine(int slices, const Strip* strips, Sums<Shape>& sums) const {
    unsigned bad_strips = 0;
#pragma unroll 1
    for (int at = 0; at < slices * kChunksPerLane; ++at) {
      const int slice = at / kChunksPerLane;
      const int i = at % kChunksPerLane;
      if (!is_marked(mark(chunk(slice, i), 0))) continue;
      chunk(slice, i) = {};
      // The 128-byte swizzle exchanges a row's eight chunks by the row's number. A strip is two chunks wide.
      const int row = i * 4 + lane_index() / 8;
      bad_strips |= 1U << (slice * kStripsPerSlice + (lane_index() ^ row) % 8 / 2);
    }
#pragma unroll 1
    for (bad_strips = __reduce_or_sync(kAllLanes, bad_strips); bad_strips != 0; bad_strips &= bad_strips - 1) {
      const Strip strip = strips[__ffs(bad_strips) - 1];
      sums.set_to_nan(strip.low, strip.high);
    }
    ptx::fence_async_proxy();
  }

 private:
  static constexpr int kWarpBytes = 16 * kSliceRowBytes;  // in each block of 64 rows
  static constexpr int kChunksPerBlock = kWarpBytes / 16 / kWarpSize;
  static constexpr int kChunksPerLane = kChunksPerBlock * Shape::kBlocks;
  static_assert(kMostStepSlices * kStripsPerSlice <= 32, "a bit for each strip of a stage");

  __device__ __forceinline__ uint4& chunk(int slice, int i) const {
    return chunks_[slice * slice_pitch_ + i / kChunksPerBlock * (4 * kWarpBytes / 16) +
                   i % kChunksPerBlock * kWarpSize];
  }

  /// 0 * x + marks, which stays zero for as long as every x is finite.
  __device__ __forceinline__ static std::uint32_t mark(const uint4& values, std::uint32_t marks) {
    for (const std::uint32_t pair : {values.x, values.y, values.z, values.w}) {
      marks = ptx::fma_pairs<Type>(pair, 0, marks);
    }
    return marks;
  }
  __device__ __forceinline__ static bool is_marked(std::uint32_t marks) { return (marks & 0x7FFF7FFF) != 0; }

  uint4* const chunks_;
  const int slice_pitch_;  // in chunks
};

}  // namespace moiety::cuda
