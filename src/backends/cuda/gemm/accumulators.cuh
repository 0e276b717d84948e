// A thread's share of a tile's results.
#pragma once

#include "backends/cuda/arch/sm80.cuh"
#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/params/experts_params.hpp"

namespace moiety::cuda {

/// In each block of 64 weight rows a warp has sixteen. Of those a thread has rows lane / 4 and lane / 4 + 8, its two
/// "halves", for tokens 2 (lane % 4) and the next of every eight. In a paired product the halves are gate and up.
template <int Blocks>
struct SixteenTokens {
  float values[Blocks][8];
  int first_row;

  __device__ __forceinline__ float& at(int block, int eight, int half, int token) {
    return values[block][4 * eight + 2 * half + token];
  }
  template <DType Type>
  __device__ __forceinline__ std::uint32_t packed(int block, int eight, int half) {
    return ptx::pack<Type>(at(block, eight, half, 0), at(block, eight, half, 1));
  }

  /// Calls visit(block, the token's row, first half, second half).
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first_row + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
#pragma unroll
      for (int block = 0; block < Blocks; ++block) {
        visit(block, row, at(block, i / 2, 0, i % 2), at(block, i / 2, 1, i % 2));
      }
    }
  }
};

template <class Shape>
struct Sums {
  float values[Shape::kBlocks][Shape::kTileRows / 2];

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < Shape::kBlocks * Shape::kTileRows / 2; ++i) values[i % Shape::kBlocks][i / Shape::kBlocks] = 0;
  }

  /// For the tokens from `low` up to `high`.
  __device__ __forceinline__ void set_to_nan(int low, int high) {
    const int first_row = lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < Shape::kTileRows / 2; ++i) {
      const bool inside =
          static_cast<unsigned>(first_row + i / 4 * 8 + i % 2 - low) < static_cast<unsigned>(high - low);
#pragma unroll
      for (int block = 0; block < Shape::kBlocks; ++block) values[block][i] = inside ? NAN : values[block][i];
    }
  }

  /// Visits a copy of each sixteen tokens that begin below `rows`, with the code of `visit` repeated for each.
  template <int Blocks = Shape::kBlocks, class Visit>
  __device__ __forceinline__ void unrolled(int rows, Visit visit) const {
#pragma unroll
    for (int first = 0; first < Shape::kTileRows; first += 16) {
      if (first >= rows) break;
      SixteenTokens<Blocks> tokens{.first_row = first};
#pragma unroll
      for (int i = 0; i < 8 * Blocks; ++i) tokens.values[i / 8][i % 8] = values[i / 8][first / 2 + i % 8];
      visit(tokens);
    }
  }

  /// The same with one copy of the code, for a `visit` that is long.
  template <class Visit>
  __device__ __forceinline__ void rolled(int rows, Visit visit) const {
#pragma unroll 1
    for (int first = 0; first < rows; first += 16) {
      SixteenTokens<Shape::kBlocks> tokens{.first_row = first};
      pick<0, Shape::kTileRows / 16 - 1>(first / 16, tokens);
      visit(tokens);
    }
  }

  /// The feature, within its matrix, of one half of a block of this thread.
  __device__ __forceinline__ static int feature_of(const Product& product, int first_group, int warp, int block,
                                                   int half) {
    const int row = (first_group + warp / 4) * Shape::kGroupRows + block * 64 + warp % 4 * 16;
    return (product.paired ? row / 2 : row + half * 8) + lane_index() / 4;
  }

 private:
  // Registers have no run-time index. The volatile moves keep this a tree of branches.
  template <int Low, int High>
  __device__ __forceinline__ void pick(int index, SixteenTokens<Shape::kBlocks>& tokens) const {
    if constexpr (Low == High) {
#pragma unroll
      for (int i = 0; i < 8 * Shape::kBlocks; ++i) {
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
