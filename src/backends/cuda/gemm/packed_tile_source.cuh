#pragma once

#include "backends/cuda/gemm/pipeline.cuh"

namespace moiety::cuda {

/// Where a work's packed tiles lie in global memory. M-tiles past the matrix's end read its last one again, and the
/// epilogue does not store their results.
template <class Shape>
class PackedTileSource {
 public:
  __device__ __forceinline__ PackedTileSource(const PackedTiles& packed, const Work& work)
      : m_tiles_(work.warpgroups * Shape::kMTiles),
        packed_bytes_(packed.bytes),
        m_tile_bytes_(packed.k_tiles * packed.bytes),
        stage_bytes_(work.base.stage_k_tiles * packed.bytes),
        last_m_tile_(packed.m_tiles - 1 - work.first_warpgroup * Shape::kMTiles),
        two_orders_(packed.two_orders),
        first_(packed.data +
               (std::int64_t{work.expert} * packed.m_tiles + work.first_warpgroup * Shape::kMTiles) * m_tile_bytes_) {}

  /// Calls copy(offset in the stage, source, bytes) for each contiguous piece of a stage.
  template <class Copy>
  __device__ __forceinline__ void for_each_piece(int first_k_tile, int k_tiles, Copy copy) const {
    const auto for_each_m_tile = [&](int to, int from, int bytes) {
#pragma unroll 1
      for (int m_tile = 0; m_tile < m_tiles_; ++m_tile) {
        copy(m_tile * stage_bytes_ + to, first_ + min(m_tile, last_m_tile_) * m_tile_bytes_ + from, bytes);
      }
    };
    if (!two_orders_) return for_each_m_tile(0, first_k_tile * packed_bytes_, k_tiles * packed_bytes_);
    for_each_k_tile(k_tiles, [&](int k_tile) {
      for_each_m_tile(k_tile * packed_bytes_, (first_k_tile + k_tile) / 2 * packed_bytes_, packed_bytes_);
    });
  }

 private:
  const int m_tiles_;
  const int packed_bytes_;
  const int m_tile_bytes_;
  const int stage_bytes_;
  const int last_m_tile_;
  const bool two_orders_;
  const std::uint8_t* const first_;
};

}  // namespace moiety::cuda
