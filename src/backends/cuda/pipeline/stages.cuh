// The ring of operand tiles in shared memory.
#pragma once

#include "backends/cuda/pipeline/queues.cuh"

namespace moiety::cuda {

/// A stage holds `Shape::kSlices` slices of K, for `Shape::kWeightRows` weight rows and up to `Shape::kTileRows`
/// tokens.
/// Quantised weights are smaller, so a stage may hold more slices of them.
template <class Shape>
struct Stages {
  using At = Cursor<Shape::kStages>;

  alignas(1024) std::uint8_t weight_tiles[Shape::kStages][Shape::kWeightBytes];
  alignas(1024) std::uint8_t token_tiles[Shape::kStages][Shape::kTokenSlices][Shape::kTileRows * ptx::kRowBytes];

  __device__ __forceinline__ std::uint32_t weights(At at, int slice) const {
    return ptx::shared_address(weight_tiles[at.index]) + slice * Shape::kWeightRows * ptx::kRowBytes;
  }
  __device__ __forceinline__ std::uint32_t tokens(At at, int slice) const {
    return ptx::shared_address(token_tiles[at.index]) + slice * sizeof(token_tiles[0][0]);
  }
};

/// Eight threads copy a row of an operand tile, 16 bytes each.
template <int Warps>
struct CopyLanes {
  static constexpr int kRowsAtOnce = Warps * kWarpSize / 8;
  int first_row;
  int chunk;

  __device__ explicit CopyLanes(int warp) : first_row(warp * 4 + lane_index() / 8), chunk(lane_index() % 8) {}

  /// How much of this thread's chunk lies within the `elements` that remain of a row.
  __device__ __forceinline__ int bytes_of(int elements) const { return min(max(elements - chunk * 8, 0), 8) * 2; }
};

}  // namespace moiety::cuda
