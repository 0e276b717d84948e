// Sorts (token, choice) pairs by expert and adapter, and shares their work among threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "backends/cpu/kernels/kernels.hpp"
#include "core/arena.hpp"
#include "core/lookup.hpp"
#include "core/threads.hpp"

namespace moiety::cpu {

inline constexpr int kTilePairs = kMostTokens;
/// Few, since segments are the tasks of the shrink.
inline constexpr int kSegmentPairs = kBundleTokens;

struct Pair {
  int expert;
  int slot;            ///< negative for none
  std::int64_t index;  ///< token * k + choice, with tokens counted from the plan's first
};

/// Pairs of one expert and one adapter.
using Segment = std::span<const Pair>;

/// Pairs of one expert.
struct Tile {
  std::span<const Pair> pairs;
  std::span<const Segment> segments;  ///< those of its pairs that have an adapter
  std::int64_t start;                 ///< the cost of one panel of every earlier tile
  std::int64_t place;                 ///< the interleaved operands of every earlier tile

  int expert() const { return pairs.front().expert; }
  int size() const { return static_cast<int>(pairs.size()); }
  /// Reading weights from memory takes about as long as multiplying them by this many more tokens.
  std::int64_t cost() const { return size() + 6; }
};

/// Consecutive tokens of a batch.
struct Tokens {
  std::int64_t first;
  std::int64_t count;
};

class Plan {
 public:
  Plan(Arena& arena, std::int64_t pairs)
      : order_(arena.take<SlotAndToken>(pairs)),
        pairs_(arena.take<Pair>(pairs)),
        segments_(arena.take<Segment>(pairs)),
        tiles_(arena.take<Tile>(pairs)) {}

  /// Without ids, every pair has expert 0. Skipped pairs are left out.
  void build(Tokens tokens, int top_k, const ExpertLookup& experts, const SlotLookup& slots);

  std::span<const Pair> pairs() const { return {pairs_, pair_count_}; }
  std::span<const Segment> segments() const { return {segments_, segment_count_}; }

  int widest_tile() const { return widest_tile_; }
  /// Enough for the interleaved operands of every tile.
  static std::int64_t most_places(std::int64_t pairs, std::int64_t experts) {
    return pairs + std::min(pairs, experts * (kBundleTokens / 2));
  }

  /// Of multiplying every tile by so many panels.
  std::int64_t cost(std::int64_t panels) const { return cost_ * panels; }

  /// Calls work(tile, first column) for the panels that start within this range of the cost.
  template <class Work>
  void visit(std::int64_t panels, std::int64_t begin, std::int64_t end, const Work& work) const {
    const std::span<const Tile> tiles(tiles_, tile_count_);
    auto tile = std::ranges::upper_bound(tiles, begin / panels, {}, &Tile::start) - 1;
    for (; tile != tiles.end() && tile->start * panels < end; ++tile) {
      const auto panel_at = [&](std::int64_t cost) {
        return std::min(panels, ceil_div(std::max<std::int64_t>(cost - tile->start * panels, 0), tile->cost()));
      };
      for (std::int64_t panel = panel_at(begin), last = panel_at(end); panel < last; ++panel) {
        work(*tile, panel * kPanelWidth);
      }
    }
  }

  /// Visits them all. Tasks are runs of panels of about equal cost, so that a thread reads weights in order, and a lone
  /// tile is shared too.
  template <class Work>
  void for_each_panel(int threads, std::int64_t columns, const Work& work) const {
    const std::int64_t panels = ceil_div(columns, kPanelWidth);
    parallel_ranges(threads, cost(panels),
                    [&](std::int64_t begin, std::int64_t end) { visit(panels, begin, end, work); });
  }

 private:
  struct SlotAndToken {
    int slot;
    std::int64_t token;

    auto operator<=>(const SlotAndToken&) const = default;
  };

  void add_tile(std::span<const Pair> pairs);

  SlotAndToken* order_;
  Pair* pairs_;
  Segment* segments_;
  Tile* tiles_;
  std::size_t pair_count_ = 0;
  std::size_t segment_count_ = 0;
  std::size_t tile_count_ = 0;
  std::int64_t cost_ = 0;
  std::int64_t places_ = 0;
  int widest_tile_ = 0;
};

}  // namespace moiety::cpu
