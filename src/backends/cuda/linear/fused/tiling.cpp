#include "backends/cuda/linear/fused/tiling.hpp"

#include <algorithm>
#include <cmath>
#include <sstream>
#include <string>

#include "backends/cuda/params/experts_params.hpp"
#include "backends/cuda/runtime/variable.hpp"
#include "core/text.hpp"

namespace moiety::cuda {
namespace {

int parts_of(const LinearShape& shape, int columns) {
  std::int64_t parts = 0;
  for (const std::int64_t out : shape.outs) parts += ceil_div(out, std::int64_t{columns});
  return static_cast<int>(parts);
}

// In an SM's cycles. Reading the weights from memory takes the same time with any tile, so it is left out.
double estimated_time(const LinearShape& shape, int tokens, int sms, TileSize tile) {
  constexpr double kBytesIntoOneSm = 52;  // a cycle
  constexpr double kBytesFromL2 = 6500;
  constexpr double kCyclesBetweenTiles = 600;
  const double tiles = static_cast<double>(parts_of(shape, tile.columns)) * ceil_div(tokens, tile.tokens);
  const double waves = std::ceil(tiles / sms);
  // A narrow wgmma waits for its operands from shared memory, and a wide one for the tensor cores.
  const double multiplying = tile.warpgroups() * std::max(2 * tile.columns, 80 + tile.columns);
  const double bytes = (std::min(tile.tokens, tokens) + tile.columns) * kSmemRowBytes;
  const double loading = bytes * std::max(1 / kBytesIntoOneSm, tiles / waves / kBytesFromL2);
  const double k_tiles = static_cast<double>(ceil_div(shape.in, kTileK) + 2);  // two for the expand
  return waves * (k_tiles * std::max(multiplying, loading) + kCyclesBetweenTiles);
}

}  // namespace

std::optional<TileSize> forced_tile_size() {
  const std::string value(variable("MOIETY_CUDA_LINEAR_TILE"));
  if (value.empty()) return std::nullopt;
  TileSize tile{};
  std::istringstream words(value);
  const bool parsed = words >> tile.tokens && words.get() == 'x' && words >> tile.columns && words.eof();
  const bool compiled = std::ranges::count(kNarrowColumns, tile.columns) > 0 ||
                        (std::ranges::count(kWideColumns, tile.columns) > 0 && tile.tokens == kMostTileTokens);
  if (!parsed || !compiled || tile.tokens < 8 || tile.tokens > kMostTileTokens || tile.tokens % 8 != 0) {
    fail(ErrorCode::kInvalidArgument, "MOIETY_CUDA_LINEAR_TILE: '{}' is not a tile of the kernel, such as 64x128",
         value);
  }
  return tile;
}

TileSize choose_tile_size(const LinearShape& shape, int tokens, int sms, bool may_be_wide) {
  TileSize best{};
  double least = INFINITY;
  const auto consider = [&](TileSize tile) {
    const double time = estimated_time(shape, tokens, sms, tile);
    if (time >= least) return;
    least = time;
    best = tile;
  };
  for (int most = kMostTileTokens; most >= 16; most /= 2) {
    const int rows = round_up(ceil_div(tokens, ceil_div(tokens, most)), 8);
    for (const int columns : kNarrowColumns) consider({rows, columns});
    if (!may_be_wide || rows <= kWarpgroupTokens) continue;
    for (const int columns : kWideColumns) consider({kMostTileTokens, columns});
  }
  return best;
}

Tiling tiling_of(const LinearShape& shape, int tokens, TileSize tile, int shared_bytes) {
  constexpr int kStageBytes = 48 << 10;
  constexpr int kShrinkBytes = 32 << 10;  // which a narrow tile leaves free
  // wgmma reads 64 tokens whatever the tile has, and what it finds past the last stage must still be shared memory.
  const int overrun = (tile.warpgroups() * kWarpgroupTokens - tile.tokens) * kSmemRowBytes;
  const int fixed_bytes =
      kProductHeaderBytes + (tile.wide() ? kStoreBufferBytes : std::max(overrun - tile.columns * kSmemRowBytes, 0));
  const int k_tile_bytes = (tile.tokens + tile.columns) * kSmemRowBytes;

  Tiling tiling{.tile = tile, .token_tiles = ceil_div(tokens, tile.tokens), .parts = parts_of(shape, tile.columns)};
  tiling.stage_k_tiles = std::clamp(kStageBytes / k_tile_bytes, 1, static_cast<int>(ceil_div(shape.in, kTileK)));
  tiling.box_k_tiles = shape.in % kTileK == 0 ? tiling.stage_k_tiles : 1;
  tiling.stage_bytes = tiling.stage_k_tiles * k_tile_bytes;
  const int room = shared_bytes - fixed_bytes - (tile.wide() ? 0 : kShrinkBytes);
  tiling.stages = std::min(room / tiling.stage_bytes, kMostProductStages);
  tiling.shared_bytes = fixed_bytes + tiling.stages * tiling.stage_bytes;
  return tiling;
}

}  // namespace moiety::cuda
