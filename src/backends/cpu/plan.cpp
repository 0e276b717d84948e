#include "backends/cpu/plan.hpp"

#include <array>
#include <bit>
#include <utility>

namespace moiety::cpu {
namespace {

// Calls visit(run) for each run of at most `longest` pairs that agree in `field`.
template <class Visit>
void for_each_run(std::span<const Pair> pairs, int Pair::*field, std::size_t longest, const Visit& visit) {
  while (!pairs.empty()) {
    std::size_t size = 1;
    while (size < std::min(longest, pairs.size()) && pairs[size].*field == pairs[0].*field) ++size;
    visit(pairs.first(size));
    pairs = pairs.subspan(size);
  }
}

}  // namespace

void Plan::build(Tokens tokens, int top_k, const ExpertLookup& experts, const SlotLookup& slots) {
  const std::span order(order_, tokens.count);
  for (std::int64_t token = 0; token < tokens.count; ++token) {
    order[token] = {slots.slot_of(tokens.first + token), token};
  }
  if (slots.any()) std::ranges::sort(order);
  const auto for_each_pair = [&](const auto& visit) {
    for (const auto [slot, token] : order) {
      for (int choice = 0; choice < top_k; ++choice) {
        const int expert = experts.ids ? experts.expert_of(tokens.first + token, choice) : 0;
        if (expert >= 0) visit(Pair{expert, slot, token * top_k + choice});
      }
    }
  };
  // Every thread waits for this, so it is a counting sort by expert, which keeps the order of the adapters.
  std::array<std::size_t, kMaxExperts> places;
  const std::span next = std::span(places).first(std::max(experts.local_experts, 1));
  std::ranges::fill(next, 0);
  for_each_pair([&](const Pair& pair) { ++next[pair.expert]; });
  for (std::size_t& place : next) pair_count_ += std::exchange(place, pair_count_);
  for_each_pair([&](const Pair& pair) { pairs_[next[pair.expert]++] = pair; });
  for_each_run(pairs(), &Pair::expert, kTilePairs, [&](std::span<const Pair> pairs) { add_tile(pairs); });
}

void Plan::add_tile(std::span<const Pair> pairs) {
  const std::size_t first_segment = segment_count_;
  for_each_run(pairs, &Pair::slot, kSegmentPairs, [&](Segment segment) {
    if (segment.front().slot >= 0) segments_[segment_count_++] = segment;
  });
  Tile& tile = tiles_[tile_count_++] = {pairs, segments().subspan(first_segment), cost_, places_};
  cost_ += tile.cost();
  const unsigned last_bundle = (tile.size() - 1) % kBundleTokens + 1;
  places_ += tile.size() - last_bundle + std::bit_ceil(last_bundle);
  widest_tile_ = std::max(widest_tile_, tile.size());
}

}  // namespace moiety::cpu
