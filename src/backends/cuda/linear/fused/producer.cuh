// The fused product's first warpgroup, which fills the stages. One thread brings the base product's operands by TMA,
// while three warps list the tile's adapters. All four then bring the expand's operands by cp.async.
#pragma once

#include "backends/cuda/arch/sm90.cuh"
#include "backends/cuda/gemm/non_finite.cuh"
#include "backends/cuda/linear/fused/tile_adapters.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {

template <DType Type>
class ProductProducer {
 public:
  __device__ __forceinline__ ProductProducer(const ProductParams& params, const OperandMaps& maps,
                                             TileAdapters& adapters, StageCursor stage)
      : params_(params), maps_(maps), adapters_(adapters), stage_(stage), lanes_(warp_index()) {}

  __device__ __forceinline__ void run() {
    // The shrink lets this kernel start once the batch is complete. The fence drops any older copy of the ids from L1.
    if (!params_.adapts) wait_for_previous_kernel();
    if (params_.adapts && warp_index() > 0) __threadfence();
    if (params_.adapts && warp_index() == 3 && lane_index() == 0)
      adapters_.has_unchecked = params_.slots.pool.has_unchecked();
    for_each_tile(
        params_, [&](const OutputTile& tile) __attribute__((always_inline)) {
          if (first_lane(warp_index()) == 0) {
            copy_base(tile, stage_);
          } else if (params_.adapts) {
            adapters_.list(params_, tile, kListBarrier);
          }
          stage_.skip(ceil_div(params_.k_tiles, params_.tiling.stage_k_tiles));
          if (!params_.adapts) return;
          // Past this barrier no thread is a lap of the ring ahead of the stage that it waits for.
          sync_producers();
          copy_expand(tile);
          sync_producers();
        });
    arch::wait_for_copies();
  }

 private:
  static constexpr int kListBarrier = 2;
  static constexpr int kRowsAtOnce = CopyLanes<kProducerWarps>::kRowsAtOnce;

  __device__ __forceinline__ static void sync_producers() { arch::sync_threads(1, kProducerThreads); }

  // The whole warp runs the loop, so that the compiler keeps TMA's operands in uniform registers. A single thread would
  // take about as long over a stage as the consumers do.
  __device__ __forceinline__ void copy_base(const OutputTile& tile, StageCursor stage) const {
    const Tiling& tiling = params_.tiling;
    const int box_k_tiles = tiling.box_k_tiles;
    const int box_bytes = box_k_tiles * (stage.token_pitch() + stage.weight_pitch());
#pragma unroll 1
    for (int first = 0; first < params_.k_tiles; first += tiling.stage_k_tiles, stage.advance()) {
      const int k_tiles = min(tiling.stage_k_tiles, params_.k_tiles - first);
      stage.wait_until_empty();
      __syncwarp();  // no lane may still be waiting when the stage comes round again
      if (!arch::elect_one()) continue;
#pragma unroll 1
      for (int k_tile = 0; k_tile < k_tiles; k_tile += box_k_tiles) {
        const int column = box_k_tiles > 1 ? 0 : (first + k_tile) * kTileK;
        const int depth = box_k_tiles > 1 ? first : 0;
        arch::expect_bytes(stage.full(), box_bytes);
        arch::tma_load(stage.weights(k_tile), maps_.weights[tile.output], stage.full(), tiling.token_tiles == 1, column,
                       tile.first_column, depth);
        arch::tma_load(stage.tokens(k_tile), maps_.input, stage.full(), false, column, tile.first_token, depth);
      }
      stage.label() = {static_cast<std::int8_t>(k_tiles), !params_.adapts && first + k_tiles == params_.k_tiles, false};
      arch::arrive_times(stage.full(), StageRing::kFillers);
    }
    __syncwarp();
  }

  // A tile with no adapter still gets one stage, which is empty and says that the tile ends.
  __device__ __forceinline__ void copy_expand(const OutputTile& tile) {
    // A load from shared memory is slow while wgmma runs, so this thread reads all that it can at once.
    const int chunks = adapters_.rank_chunks;
    const bool one_chunk_each = adapters_.one_chunk_each;
    const bool guards = adapters_.has_unchecked;
    AdapterKey own_rows[kMostTileTokens / kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kMostTileTokens / kRowsAtOnce; ++i)
      own_rows[i] = adapters_.of_token[lanes_.first_row + i * kRowsAtOnce];

    ChunkCursor at;
    int left = ceil_div(chunks, int{kRankChunksPerKTile});
    int index = lanes_.chunk / 2;
    do {
      const int k_tiles = min(params_.tiling.stage_k_tiles, left);
      left -= k_tiles;
      stage_.wait_until_empty();
#pragma unroll 1
      for (int k_tile = 0; k_tile < k_tiles; ++k_tile, index += kRankChunksPerKTile) {
        const Chunk chunk = index >= chunks  ? Chunk{}
                            : one_chunk_each ? Chunk{adapters_.distinct[index]}
                                             : at.seek(adapters_, index);
        const int first_rank = chunk.first_rank + lanes_.chunk % 2 * 8;
        copy_b(tile, chunk.key, first_rank, stage_.weights(k_tile));
        const bool spoiled = (guards && guard_b(chunk.key, stage_.weights(k_tile))) || chunk.key.is_bad_id();
        if (!shrunk_is_ready_) wait_for_previous_kernel();
        shrunk_is_ready_ = true;
        copy_shrunk(tile, chunk.key, first_rank, spoiled, own_rows, stage_.tokens(k_tile));
      }
      if (threadIdx.x == 0) stage_.label() = {static_cast<std::int8_t>(k_tiles), left == 0, true};
      stage_.full().arrive_after_copies();
      stage_.full().arrive_as_warp();
      stage_.advance();
    } while (left > 0);
  }

  /// Calls visit(row, its address) for this thread's rows of a k-tile of weights.
  template <class Visit>
  __device__ __forceinline__ void for_each_row(std::uint32_t k_tile, Visit visit) const {
    const int rows = params_.tiling.tile.columns;
    std::uint32_t to = k_tile + lanes_.place(0);
#pragma unroll 4
    for (int row = lanes_.first_row; row < rows; row += kRowsAtOnce, to += kRowsAtOnce * kSmemRowBytes) visit(row, to);
  }

  // A thread copies eight ranks of each of its rows.
  __device__ __forceinline__ void copy_b(const OutputTile& tile, AdapterKey key, int first_rank,
                                         std::uint32_t k_tile) const {
    const int ranks = key.is_bad_id() ? 0 : min(max(key.rank() - first_rank, 0), 8);
    const int pitch = ranks > 0 ? adapters_.b_pitch[key.token()] : 0;
    const int columns = params_.outputs[tile.output].columns - tile.first_column;
    // A cp.async of no bytes still needs a valid address.
    const void* from = arch::row_address(ranks > 0 ? adapters_.b[key.token()] + first_rank : params_.shrunk.values,
                                         tile.first_column + min(lanes_.first_row, columns - 1), pitch);
    const auto copy_rows = [&](auto copy) {
      for_each_row(k_tile, [&](int row, std::uint32_t to) {
        copy(to, ranks > 0 && row < columns);
        if (row + kRowsAtOnce < columns) from = arch::next_row(from, kRowsAtOnce * pitch);
      });
    };
    if (ranks % 8 == 0) {
      copy_rows([&](std::uint32_t to, bool wanted) { arch::copy16(to, from, wanted); });
    } else {
      copy_rows([&](std::uint32_t to, bool wanted) { arch::copy_first(to, from, wanted ? 2 * ranks : 0); });
    }
  }

  __device__ __forceinline__ static uint4& shared_at(std::uint32_t address) {
    return *static_cast<uint4*>(__cvta_shared_to_generic(address));
  }

  // Other adapters' tokens are multiplied by B too, as zeros, and 0 * NaN is NaN. A B in the caller's memory can turn
  // to NaN at any time, so this clears what is not finite. It returns whether any thread has done so for this adapter.
  __device__ __forceinline__ bool guard_b(AdapterKey key, std::uint32_t k_tile) const {
    arch::wait_for_copies();
    std::uint32_t marks = 0;
    for_each_row(k_tile, [&](int, std::uint32_t address) { marks = mark_non_finite<Type>(shared_at(address), marks); });
    if (is_marked(marks)) {
      for_each_row(k_tile, [&](int, std::uint32_t address) { shared_at(address) = {}; });
      atomicOr(&adapters_.spoiled[key.token() / 32], 1U << key.token() % 32);
    }
    sync_producers();
    return (atomicOr(&adapters_.spoiled[key.token() / 32], 0) >> key.token() % 32 & 1) != 0;
  }

  // The tokens of a `spoiled` adapter get NaN.
  template <int kRounds>
  __device__ __forceinline__ void copy_shrunk(const OutputTile& tile, AdapterKey key, int first_rank, bool spoiled,
                                              const AdapterKey (&own_rows)[kRounds], std::uint32_t k_tile) const {
    const int pitch = 2 * params_.shrunk.pitch;
    const void* from =
        arch::row_address(params_.shrunk.row(tile.output, tile.first_token) + first_rank, lanes_.first_row, pitch);
    const int rows = min(params_.tiling.tile.tokens, params_.tokens - tile.first_token);
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const int row = lanes_.first_row + i * kRowsAtOnce;
      if (row >= rows) break;
      const std::uint32_t to = k_tile + lanes_.place(i * kRowsAtOnce);
      const bool own = own_rows[i].is_same_adapter(key);
      if (own && spoiled) {
        shared_at(to) = {~0U, ~0U, ~0U, ~0U};
      } else {
        arch::copy16(to, from, own);
      }
      from = arch::next_row(from, kRowsAtOnce * pitch);
    }
  }

  const ProductParams& params_;
  const OperandMaps& maps_;
  TileAdapters& adapters_;
  StageCursor stage_;
  const CopyLanes<kProducerWarps> lanes_;
  bool shrunk_is_ready_ = false;
};

}  // namespace moiety::cuda
