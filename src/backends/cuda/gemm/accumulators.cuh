// A consumer thread's accumulators: its share of a tile's results, in the layout that wgmma gives them.
#pragma once

#include "backends/cuda/arch/sm80.cuh"
#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/params/experts_params.hpp"

namespace moiety::cuda {

/// A thread's accumulators for sixteen tokens. A warp has sixteen weight rows of each m-tile. Of those a thread has
/// rows lane / 4 and lane / 4 + 8, its two "halves". Of every eight tokens it has 2 (lane % 4) and the next. In a
/// paired GEMM the halves are gate and up.
template <int MTiles>
struct SixteenTokens {
  float values[MTiles][8];
  int first_row;

  __device__ __forceinline__ float& at(int m_tile, int eight, int half, int token) {
    return values[m_tile][4 * eight + 2 * half + token];
  }
  template <DType Type>
  __device__ __forceinline__ std::uint32_t packed(int m_tile, int eight, int half) {
    return arch::pack<Type>(at(m_tile, eight, half, 0), at(m_tile, eight, half, 1));
  }

  /// Calls visit(m-tile, the token's row, first half, second half).
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first_row + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
#pragma unroll
      for (int m_tile = 0; m_tile < MTiles; ++m_tile) {
        visit(m_tile, row, at(m_tile, i / 2, 0, i % 2), at(m_tile, i / 2, 1, i % 2));
      }
    }
  }
};

template <class Shape>
struct Accumulators {
  float values[Shape::kMTiles][Shape::kTileRows / 2];

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < Shape::kMTiles * Shape::kTileRows / 2; ++i) values[i % Shape::kMTiles][i / Shape::kMTiles] = 0;
  }

  /// For the tokens from `low` up to `high`.
  __device__ __forceinline__ void set_to_nan(int low, int high) {
    const int first_row = lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < Shape::kTileRows / 2; ++i) {
      const bool inside =
          static_cast<unsigned>(first_row + i / 4 * 8 + i % 2 - low) < static_cast<unsigned>(high - low);
#pragma unroll
      for (int m_tile = 0; m_tile < Shape::kMTiles; ++m_tile) values[m_tile][i] = inside ? NAN : values[m_tile][i];
    }
  }

  /// Visits a copy of each sixteen tokens that begin below `rows`, with the code of `visit` repeated for each.
  template <int MTiles = Shape::kMTiles, class Visit>
  __device__ __forceinline__ void unrolled(int rows, Visit visit) const {
#pragma unroll
    for (int first = 0; first < Shape::kTileRows; first += 16) {
      if (first >= rows) break;
      SixteenTokens<MTiles> tokens{.first_row = first};
#pragma unroll
      for (int i = 0; i < 8 * MTiles; ++i) tokens.values[i / 8][i % 8] = values[i / 8][first / 2 + i % 8];
      visit(tokens);
    }
  }

  /// The same with one copy of the code, for a `visit` that is long.
  template <class Visit>
  __device__ __forceinline__ void rolled(int rows, Visit visit) const {
#pragma unroll 1
    for (int first = 0; first < rows; first += 16) {
      SixteenTokens<Shape::kMTiles> tokens{.first_row = first};
      pick<0, Shape::kTileRows / 16 - 1>(first / 16, tokens);
      visit(tokens);
    }
  }

  /// The output feature, within its matrix, that this thread holds in one half of an m-tile.
  __device__ __forceinline__ static int feature_of(const GemmParams& gemm, int first_warpgroup, int warp, int m_tile,
                                                   int half) {
    const int row = (first_warpgroup + warp / 4) * Shape::kWarpgroupRows + m_tile * 64 + warp % 4 * 16;
    return (gemm.paired ? row / 2 : row + half * 8) + lane_index() / 4;
  }

 private:
  // Registers cannot be indexed at run time. The volatile moves keep this a tree of branches.
  template <int Low, int High>
  __device__ __forceinline__ void pick(int index, SixteenTokens<Shape::kMTiles>& tokens) const {
    if constexpr (Low == High) {
#pragma unroll
      for (int i = 0; i < 8 * Shape::kMTiles; ++i) {
        asm volatile("mov.f32 %0, %1;" : "=f"(tokens.values[i / 8][i % 8]) : "f"(values[i / 8][8 * Low + i % 8]));
      }
    } else if (index <= (Low + High) / 2) {
      pick<Low, (Low + High) / 2>(index, tokens);
    } else {
      pick<(Low + High) / 2 + 1, High>(index, tokens);
    }
  }
};

}  // namespace moiety::cuda
