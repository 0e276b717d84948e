// Which rank holds which experts.
#pragma once

#include <cstdint>
#include <vector>

#include "parallel/agreement/peers.hpp"

namespace moiety {

/// The first copy of an expert has the router's id for it. Further copies have ids from E up.
struct Placement {
  /// `given` is ParallelOptions::placement. Throws unless it puts every expert somewhere, and one on every rank.
  Placement(const std::vector<std::vector<int>>& given, int experts, const Peers& peers);

  bool replicates() const { return replica_starts.back() > replica_starts.front(); }

  std::vector<std::vector<int>> lists;  // the experts of each rank
  std::vector<int> local_experts;
  std::vector<std::int32_t> replica_starts;  // [E + 1]
  std::vector<std::int32_t> owners;          // by id
  std::vector<std::int32_t> expert_map;      // by id
  std::uint64_t hash = 0;                    // the same on every rank
};

}  // namespace moiety
