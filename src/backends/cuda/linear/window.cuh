// A block's sort of its window of tokens by adapter. Every block of a window finds the same tiles, so none needs
// another.
#pragma once

#include <cstdint>

#include "backends/cuda/linear/update.hpp"
#include "backends/cuda/params/checked_slots.cuh"

namespace moiety::cuda {

inline constexpr int kWindowWarps = kWindowTokens / kWarpSize;

/// Up to kUpdateTileTokens tokens of one adapter, or tokens with bad ids.
struct alignas(8) TokenTile {
  std::int16_t slot;   // or kInvalid
  std::int16_t first;  // in `Window::sorted`
  int tokens;
};

/// It lies in shared memory. The grid's z is the window, and its y the share of that window's tiles.
struct Window {
  // There is a bin for each slot, and a last one for bad ids.
  std::uint64_t counts[kMaxAdapters + 1];  // a byte for each warp: how many of its tokens are in the bin
  int starts[kMaxAdapters + 1];            // the tiles and the tokens before the bin
  int warp_totals[kWindowWarps];
  TokenTile tiles[kWindowTokens];
  std::uint8_t sorted[kWindowTokens];

  struct Share {
    int begin;
    int end;
  };

  /// Comes before `sort`. It reads nothing of the batch.
  __device__ __forceinline__ void clear(const SlotDirectory& pool) {
    for (int bin = static_cast<int>(threadIdx.x); bin <= pool.slots; bin += kWindowTokens) counts[bin] = 0;
    __syncthreads();
  }

  /// The whole block calls it. Adapters are ordered by their first tokens, and tokens that have none are left out.
  /// Returns the number of tiles.
  __device__ __forceinline__ int sort(const UpdateParams& params) {
    static_assert(kWindowWarps == sizeof(counts[0]));
    const SlotLookup& slots = params.slots;
    const int token = static_cast<int>(blockIdx.z * kWindowTokens + threadIdx.x);
    const bool segments_valid = check_segments(slots, params.faults);
    const int slot =
        token < params.tokens ? check_slot(slots, segments_valid, params.first_token + token, params.faults) : kNone;
    const bool listed = slot != kNone;
    const int bin = slot == kInvalid ? slots.pool.slots : slot;

    const unsigned peers = __match_any_sync(kAllLanes, slot);
    const int earlier_peers = __popc(peers & ((1U << lane_index()) - 1));
    if (listed && earlier_peers == 0) reinterpret_cast<std::uint8_t*>(counts + bin)[warp_index()] = __popc(peers);
    __syncthreads();

    // A bin's first token stands for it in a running sum, which has tiles in its high half and tokens in its low half.
    const std::uint64_t by_warp = listed ? counts[bin] : 0;
    const int size = sum_of_bytes(by_warp);
    const int place = sum_of_bytes(by_warp & ((std::uint64_t{1} << 8 * warp_index()) - 1)) + earlier_peers;
    const bool leads = listed && place == 0;
    const int own = leads ? ceil_div(size, kUpdateTileTokens) << kHalf | size : 0;
    const int within_warp = inclusive_sum(own);
    if (lane_index() == kWarpSize - 1) warp_totals[warp_index()] = within_warp;
    __syncthreads();

    int before = within_warp - own;
    int total = 0;
#pragma unroll
    for (int warp = 0; warp < kWindowWarps; ++warp) {
      if (warp < warp_index()) before += warp_totals[warp];
      total += warp_totals[warp];
    }
    if (leads) starts[bin] = before;
    __syncthreads();

    if (listed) {
      const int position = (starts[bin] & ((1 << kHalf) - 1)) + place;
      sorted[position] = static_cast<std::uint8_t>(threadIdx.x);
      if (place % kUpdateTileTokens == 0) {
        tiles[(starts[bin] >> kHalf) + place / kUpdateTileTokens] = {static_cast<std::int16_t>(slot),
                                                                     static_cast<std::int16_t>(position),
                                                                     min(size - place, int{kUpdateTileTokens})};
      }
    }
    __syncthreads();
    return total >> kHalf;
  }

  /// This block's tiles. Consecutive ones mostly have one adapter, whose factors then stay in L1.
  static __device__ __forceinline__ Share share_of(unsigned tile_count) {
    return {static_cast<int>(ceil_div(tile_count * blockIdx.y, gridDim.y)),
            static_cast<int>(ceil_div(tile_count * (blockIdx.y + 1), gridDim.y))};
  }

  /// Counted from `first_token`, or kNone where the tile has no such row.
  __device__ __forceinline__ int token_of(const TokenTile& tile, int row) const {
    return row < tile.tokens ? static_cast<int>(blockIdx.z) * kWindowTokens + sorted[tile.first + row] : kNone;
  }

 private:
  static constexpr int kHalf = 16;

  static __device__ __forceinline__ int sum_of_bytes(std::uint64_t bytes) {
    constexpr unsigned kOnes = 0x01010101;
    return __dp4a(static_cast<unsigned>(bytes), kOnes, __dp4a(static_cast<unsigned>(bytes >> 32), kOnes, 0U));
  }
};

}  // namespace moiety::cuda
