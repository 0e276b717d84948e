#pragma once

#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/params/experts_params.hpp"
#include "backends/cuda/weights/pack.hpp"

namespace moiety::cuda {

/// Which weights of the canonical matrices a thread has in one packed tile.
class TilePlace {
 public:
  __device__ TilePlace(const Packing& packing, std::int64_t index)
      : packing_(packing),
        packed_(packing.packed),
        tile_(const_cast<std::uint8_t*>(packed_.data) + index * packed_.bytes),
        expert_(static_cast<int>(index / packed_.k_tiles / packed_.m_tiles)),
        first_row_(static_cast<int>(index / packed_.k_tiles % packed_.m_tiles) * kPackedTileRows + warp_index() * 16),
        first_column_(static_cast<int>(index % packed_.k_tiles) * kTileK) {}

 protected:
  __device__ int bits() const { return code_bytes(packed_.codes) / 512; }
  __device__ bool fp4_for_bf16() const {
    return bits() == 4 && !is_integer(packed_.codes) && packing_.dtype == DType::kBF16;
  }

  /// A thread has `bits()` words of codes.
  __device__ std::uint32_t& word_at(int word) const {
    return reinterpret_cast<std::uint32_t*>(tile_)[(word / 4 * kPackedTileThreads + threadIdx.x) * 4 + word % 4];
  }

  /// Calls `visit(field, half, row, column)` for each code of a word that is not padding.
  template <class Visit>
  __device__ void for_each_code(int word, Visit visit) const {
    const int per_half = 16 / bits();
    for (int field = 0; field < 2 * per_half; ++field) {
      const int half = field % per_half % 2;
      const int position = (word * per_half + field % per_half) / 2 * 8 + lane_index() % 4 * 2 + field / per_half;
      if (feature(half) >= packing_.features || first_column_ + position >= packing_.k) continue;
      visit(field, half, feature(half), column_at(position, half));
    }
  }

  __device__ int feature(int half) const {
    return (packing_.paired ? first_row_ / 2 : first_row_ + half * 8) + lane_index() / 4;
  }

  const Packing& packing_;
  const PackedTiles& packed_;
  std::uint8_t* const tile_;
  const int expert_;
  const int first_row_;
  const int first_column_;

 private:
  __device__ int column_at(int position, int half) const {
    if (packed_.order == nullptr) return first_column_ + position;
    const int first = packed_.two_orders ? 2 * first_column_ + half * kTileK : first_column_;
    return packed_.order[std::int64_t{expert_} * packed_.walked_k_tiles() * kTileK + first + position];
  }
};

}  // namespace moiety::cuda
