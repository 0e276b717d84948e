// The adapters of one tile's tokens. Each brings its rank chunks to the tile's expand, in the order of the slots.
#pragma once

#include "backends/cuda/linear/fused/stages.cuh"
#include "backends/cuda/params/checked_slots.cuh"

namespace moiety::cuda {

/// A slot, the LoRA rank that this call reads of it, and one of the tile's tokens that has it.
struct AdapterKey {
  static constexpr unsigned kAbsent = ~0U;
  static constexpr int kBadId = kMaxAdapters;  // in place of a slot
  static_assert(kMostTileTokens <= 1 << 8 && kMaxRank < 1 << 12 && kBadId < 1 << 11);

  unsigned bits;

  __device__ __forceinline__ static AdapterKey of(int slot, int rank, int token) {
    return {rank > 0 ? static_cast<unsigned>(slot << 20 | rank << 8 | token) : kAbsent};
  }
  __device__ __forceinline__ bool is_bad_id() const { return bits >> 20 == kBadId; }
  __device__ __forceinline__ int rank() const { return static_cast<int>(bits >> 8 & 0xFFF); }
  __device__ __forceinline__ int token() const { return static_cast<int>(bits & 0xFF); }
  __device__ __forceinline__ int rank_chunks() const { return ceil_div(rank(), int{kChunkRanks}); }
  __device__ __forceinline__ bool is_same_adapter(AdapterKey other) const { return (bits ^ other.bits) >> 8 == 0; }
};

/// It lies in shared memory.
struct TileAdapters {
  static constexpr int kListers = kProducerThreads - kWarpSize;

  // By token.
  const std::uint16_t* b[kMostTileTokens];
  int b_pitch[kMostTileTokens];  // bytes
  AdapterKey of_token[kMostTileTokens];
  unsigned spoiled[kMostTileTokens / 32];  // a bit for the token in each key of `distinct`: its B is not finite

  AdapterKey distinct[kMostTileTokens];
  int rank_chunks;
  bool one_chunk_each;
  bool has_unchecked;

  /// Every producer warp but the first calls it. They meet at the named barrier.
  __device__ __forceinline__ void list(const ProductParams& params, const OutputTile& tile, int barrier) {
    const SlotLookup& slots = params.slots;
    const bool segments_valid = check_segments(slots, params.faults);
    const int tokens = min(params.tiling.tile.tokens, params.tokens - tile.first_token);
#pragma unroll 1
    for (int row = static_cast<int>(threadIdx.x) - kWarpSize; row < kMostTileTokens; row += kListers) {
      const int token = params.first_token + tile.first_token + row;
      const int slot = row < tokens ? check_slot(slots, segments_valid, token, params.faults) : kNone;
      if (slot >= 0) {
        const Factors factors = params.outputs[tile.output].table[slot];
        b[row] = static_cast<const std::uint16_t*>(factors.b);
        b_pitch[row] = 2 * factors.b_row_stride;
        of_token[row] = AdapterKey::of(slot, slots.rank_of(slot, factors.rank), row);
      } else {
        of_token[row] = AdapterKey::of(AdapterKey::kBadId, slot == kInvalid ? 1 : 0, row);
      }
    }
    arch::sync_threads(barrier, kListers);
    if (warp_index() == 1) find_distinct();
  }

 private:
  __device__ __forceinline__ void find_distinct() {
    unsigned keys[kMostTileTokens / kWarpSize];
#pragma unroll
    for (int i = 0; i < kMostTileTokens / kWarpSize; ++i) keys[i] = of_token[i * kWarpSize + lane_index()].bits;
    int chunks = 0;
    int count = 0;
#pragma unroll 1
    for (;; ++count) {
      const AdapterKey least{__reduce_min_sync(kAllLanes, min(min(keys[0], keys[1]), min(keys[2], keys[3])))};
      if (least.bits == AdapterKey::kAbsent) break;
#pragma unroll
      for (unsigned& key : keys) key = least.is_same_adapter({key}) ? AdapterKey::kAbsent : key;
      chunks += least.rank_chunks();
      if (lane_index() == 0) distinct[count] = least;
    }
    if (lane_index() < kMostTileTokens / 32) spoiled[lane_index()] = 0;
    if (lane_index() > 0) return;
    rank_chunks = chunks;
    one_chunk_each = chunks == count;
  }
};

/// A rank chunk. As it is made, it has no ranks and belongs to no token.
struct Chunk {
  AdapterKey key{};
  int first_rank = 0;
};

/// Walks a tile's rank chunks, forwards only.
class ChunkCursor {
 public:
  __device__ __forceinline__ Chunk seek(const TileAdapters& adapters, int chunk) {
    for (;; ++adapter_) {
      const AdapterKey key = adapters.distinct[adapter_];
      if (chunk < first_chunk_ + key.rank_chunks()) return {key, (chunk - first_chunk_) * kChunkRanks};
      first_chunk_ += key.rank_chunks();
    }
  }

 private:
  int adapter_ = 0;
  int first_chunk_ = 0;
};

}  // namespace moiety::cuda
