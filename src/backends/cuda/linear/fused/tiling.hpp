// How the fused product cuts its outputs into tiles, and its shared memory into stages. None of it changes a bit.
#pragma once

#include <array>
#include <optional>

#include "core/linear_runner.hpp"

namespace moiety::cuda {

inline constexpr int kWarpgroupTokens = 64;
inline constexpr int kMostTileTokens = 2 * kWarpgroupTokens;
inline constexpr int kMostProductStages = 8;

/// The widths that each kernel is compiled for. The narrow one leaves an SM room for the shrink. The wide one takes
/// only outputs that TMA can write, and tiles of kMostTileTokens.
inline constexpr std::array kNarrowColumns{8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128};
inline constexpr std::array kWideColumns{192, 256};

/// Shared memory begins with the barriers and lists. The wide kernel's buffers for its stores come next, then the
/// stages.
inline constexpr int kProductHeaderBytes = 3072;
inline constexpr int kStoreBufferBytes = 32 << 10;

struct TileSize {
  int tokens;  // a multiple of 8
  int columns;

  MOIETY_HOST_DEVICE bool wide() const { return columns > 128; }
  MOIETY_HOST_DEVICE int warpgroups() const { return ceil_div(tokens, int{kWarpgroupTokens}); }
};

struct Tiling {
  TileSize tile;
  int token_tiles;
  int parts;  // tiles across all outputs
  int stages;
  int stage_k_tiles;
  int box_k_tiles;  // that one TMA copy brings: a stage's, or 1 if the inputs end within a k-tile
  int stage_bytes;
  int shared_bytes;
};

/// What the variable MOIETY_CUDA_LINEAR_TILE asks for.
std::optional<TileSize> forced_tile_size();
TileSize choose_tile_size(const LinearShape& shape, int tokens, int sms, bool may_be_wide);
Tiling tiling_of(const LinearShape& shape, int tokens, TileSize tile, int shared_bytes);

}  // namespace moiety::cuda
