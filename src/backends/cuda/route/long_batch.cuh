// W x for prefill: tiles of 64 tokens and 64 experts go through a cp.async pipeline. Rows are aligned to 16 bytes.
#pragma once

#include <algorithm>

#include "backends/cuda/arch/sm80.cuh"
#include "backends/cuda/route/launches.hpp"
#include "backends/cuda/route/split_k.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {

inline constexpr int kLongTile = 64;
inline constexpr int kLongBatchThreads = 4 * kWarpSize;  // each warp has a quarter of the tile

/// One k-tile of one operand in shared memory, in chunks of 16 bytes.
template <DType kType>
struct OperandTile {
  static constexpr int kChunkColumns = 16 / size_of(kType);
  static constexpr int kRowChunks = kTileColumns / kChunkColumns;
  uint4 chunks[kLongTile * kRowChunks];

  // Eight lanes read at once, from two rows. Odd rows take the banks that even rows leave.
  static __device__ __forceinline__ int position(int row, int column) {
    return row * kRowChunks + ((column / kChunkColumns) ^ ((row & 1) * (kType == DType::kF32 ? 1 : 4)));
  }

  __device__ __forceinline__ Stored<kType> read(int row, int column) const {
    Stored<kType> stored;
#pragma unroll
    for (int i = 0; i < Stored<kType>::kChunks; ++i) {
      stored.chunks[i] = chunks[position(row, column + i * kChunkColumns)];
    }
    return stored;
  }
};

/// A thread's share of filling the tiles of one operand. Rows past the matrix's end repeat its last.
template <DType kType>
class TileFetcher {
 public:
  __device__ __forceinline__ TileFetcher(const Strided& matrix, std::int64_t first_row) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const std::int64_t source = std::min(first_row + row(i), matrix.rows - 1);
      rows_[i] = static_cast<const char*>(matrix.data) + source * matrix.row_stride * size_of(kType);
    }
  }

  __device__ __forceinline__ void fetch(OperandTile<kType>& tile, int first_column, int hidden) const {
    const int column = static_cast<int>(threadIdx.x % Tile::kRowChunks) * Tile::kChunkColumns;
    const bool valid = first_column + column < hidden;
    const std::int64_t offset = valid ? (first_column + column) * size_of(kType) : 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      arch::copy16_or_zeros(&tile.chunks[Tile::position(row(i), column)], rows_[i] + offset, valid);
    }
  }

 private:
  using Tile = OperandTile<kType>;
  static constexpr int kRowsAtOnce = kLongBatchThreads / Tile::kRowChunks;
  static constexpr int kRows = kLongTile / kRowsAtOnce;
  static __device__ __forceinline__ int row(int i) {
    return i * kRowsAtOnce + static_cast<int>(threadIdx.x / Tile::kRowChunks);
  }

  const char* rows_[kRows];
};

template <DType kInput, DType kWeight>
struct LongBatchStage {
  static constexpr int kCount = kInput == DType::kF32 || kWeight == DType::kF32 ? 3 : 4;
  OperandTile<kInput> tokens;
  OperandTile<kWeight> experts;
};

/// A warp's 32 tokens and 32 experts.
struct WarpAccumulators {
  static constexpr int kSize = kLongTile / 2;
  static constexpr int kTokenTiles = kSize / kMmaTokens;
  static constexpr int kExpertTiles = kSize / kMmaExperts;
  float tiles[kTokenTiles * kExpertTiles][4] = {};

  static __device__ __forceinline__ int first_token() { return warp_index() / 2 * kSize; }
  static __device__ __forceinline__ int first_expert() { return warp_index() % 2 * kSize; }

  template <DType kInput, DType kWeight>
  __device__ __forceinline__ void add_columns(const LongBatchStage<kInput, kWeight>& stage, int column) {
    decltype(fragment_of<kInput, kWeight>({})) tokens[2 * kTokenTiles];
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      tokens[i] = fragment_of<kInput, kWeight>(stage.tokens.read(first_token() + i * 8 + fragment_row(), column));
    }
#pragma unroll
    for (int j = 0; j < kExpertTiles; ++j) {
      const auto expert =
          fragment_of<kWeight, kInput>(stage.experts.read(first_expert() + j * kMmaExperts + fragment_row(), column));
#pragma unroll
      for (int i = 0; i < kTokenTiles; ++i) {
        accumulate<kInput, kWeight>(tiles[i * kExpertTiles + j], tokens[2 * i], tokens[2 * i + 1], expert);
      }
    }
  }

  // Calls visit(tile, i) for each sum of this lane.
  template <class Visit>
  static __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int index = 0; index < kTokenTiles * kExpertTiles * 4; ++index) visit(index / 4, index % 4);
  }
};

__device__ __forceinline__ uint4* dynamic_shared() {
  extern __shared__ uint4 router_tiles[];
  return router_tiles;
}

template <DType kInput, DType kWeight>
__global__ void __launch_bounds__(kLongBatchThreads) long_batch_kernel(const __grid_constant__ LogitsParams params) {
  using Stage = LongBatchStage<kInput, kWeight>;
  constexpr int kUnroll =
      kInput == kWeight && kInput != DType::kF32 ? 2 : 1;  // operands in several parts fill the registers
  auto* stages = reinterpret_cast<Stage*>(dynamic_shared());
  const unsigned expert_tiles = ceil_div(params.experts, kLongTile);
  const int first_expert = static_cast<int>(blockIdx.x % expert_tiles) * kLongTile;
  const std::int64_t first_token = std::int64_t{blockIdx.x / expert_tiles} * kLongTile;
  const int k_tiles = ceil_div(params.hidden, kTileColumns);
  const int split_k_tiles = split_columns(params.hidden) / kTileColumns;
  const TileFetcher<kInput> tokens(params.input, first_token);
  const TileFetcher<kWeight> experts(params.weight, first_expert);
  const auto fetch = [&](int k_tile) {
    if (k_tile < k_tiles) {
      Stage& stage = stages[k_tile % Stage::kCount];
      tokens.fetch(stage.tokens, k_tile * kTileColumns, params.hidden);
      experts.fetch(stage.experts, k_tile * kTileColumns, params.hidden);
    }
    arch::commit_copy_group();
  };
  let_next_kernel_start();
  wait_for_previous_kernel();

#pragma unroll 1
  for (int k_tile = 0; k_tile < Stage::kCount - 1; ++k_tile) fetch(k_tile);
  WarpAccumulators total;
#pragma unroll 1
  for (int first = 0; first < k_tiles; first += split_k_tiles) {
    WarpAccumulators split;
#pragma unroll 1
    for (int k_tile = first; k_tile < min(first + split_k_tiles, k_tiles); ++k_tile) {
      arch::wait_for_copy_groups<Stage::kCount - 2>();
      // Each thread has waited for its own copies of this k-tile, so past the barrier all of it has landed. Every warp
      // has also finished with the previous k-tile, whose stage is filled next.
      __syncthreads();
      fetch(k_tile + Stage::kCount - 1);
#pragma unroll kUnroll
      for (int column = 0; column < kTileColumns; column += kMmaColumns) {
        split.add_columns(stages[k_tile % Stage::kCount], column + fragment_column());
      }
    }
    WarpAccumulators::for_each([&](int tile, int i) { total.tiles[tile][i] += split.tiles[tile][i]; });
  }

  WarpAccumulators::for_each([&](int tile, int i) {
    const std::int64_t token = first_token + WarpAccumulators::first_token() +
                               tile / WarpAccumulators::kExpertTiles * kMmaTokens + sum_token(i);
    const int expert = first_expert + WarpAccumulators::first_expert() +
                       tile % WarpAccumulators::kExpertTiles * kMmaExperts + sum_expert(i);
    if (token < params.input.rows && expert < params.experts) {
      params.scratch.raw_logits[token * params.experts + expert] = total.tiles[tile][i];
    }
  });
}

}  // namespace moiety::cuda
