#include "parallel/dispatch/placement.hpp"

#include <algorithm>
#include <numeric>

#include "core/lookup.hpp"
#include "core/text.hpp"

namespace moiety {
namespace {

using Lists = std::vector<std::vector<int>>;

Lists even_runs(int experts, int ranks) {
  if (ranks > experts) {
    fail(ErrorCode::kInvalidArgument,
         "expert_group: it has {} ranks, for {} experts; give a placement that replicates some, or use tensor_group",
         ranks, experts);
  }
  Lists lists(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    lists[rank].resize(experts * (rank + 1) / ranks - experts * rank / ranks);
    std::iota(lists[rank].begin(), lists[rank].end(), experts * rank / ranks);
  }
  return lists;
}

std::vector<int> count_copies(const Lists& lists, int experts, int ranks) {
  if (std::ssize(lists) != ranks) {
    fail(ErrorCode::kInvalidArgument, "placement: it has {} lists, and expert_group {} ranks", lists.size(), ranks);
  }
  std::vector<int> copies(experts);
  for (int rank = 0; rank < ranks; ++rank) {
    if (lists[rank].empty()) fail(ErrorCode::kInvalidArgument, "placement: rank {} has no expert", rank);
    for (const int expert : lists[rank]) {
      if (expert < 0 || expert >= experts) {
        fail(ErrorCode::kInvalidArgument, "placement: rank {} has expert {}; expected 0 to {}", rank, expert,
             experts - 1);
      }
      if (std::ranges::count(lists[rank], expert) > 1) {
        fail(ErrorCode::kInvalidArgument, "placement: rank {} has expert {} twice", rank, expert);
      }
      ++copies[expert];
    }
  }
  if (const auto missing = std::ranges::find(copies, 0); missing != copies.end()) {
    fail(ErrorCode::kInvalidArgument, "placement: no rank has expert {}", missing - copies.begin());
  }
  return copies;
}

}  // namespace

Placement::Placement(const Lists& given, int experts, const Peers& peers)
    : lists(given.empty() ? even_runs(experts, peers.expert_ranks) : given), replica_starts{experts} {
  for (const int copies : count_copies(lists, experts, peers.expert_ranks)) {
    replica_starts.push_back(replica_starts.back() + copies - 1);
  }
  local_experts = lists[peers.expert_rank];
  owners.resize(replica_starts.back());
  expert_map.resize(owners.size(), kNone);
  std::vector<int> placed(experts);
  std::string spelled;
  for (int rank = 0; rank < peers.expert_ranks; ++rank) {
    for (int local = 0; local < std::ssize(lists[rank]); ++local) {
      const int expert = lists[rank][local];
      const int earlier = placed[expert]++;
      const int id = earlier == 0 ? expert : replica_starts[expert] + earlier - 1;
      owners[id] = rank;
      if (rank == peers.expert_rank) expert_map[id] = local;
      spelled += text("{}:{} ", rank, expert);
    }
  }
  hash = fingerprint_of(spelled);
}

}  // namespace moiety
