#include "layer/distributed/parallel_checkpoint.hpp"

#include <algorithm>
#include <vector>

#include "core/text.hpp"

namespace moiety {
namespace {

/// The hashes of one expert, or of all else in the layer. 0 stands for a hash that this rank has not computed.
struct Hashes {
  Fingerprint all = 0;
  Fingerprint sample = 0;
};

// Which copy of the checkpoint each rank reads. A "place" is a rank's position in the result of Peers::gather.
class Copies {
 public:
  Copies(const Peers& peers, Fingerprint own) : peers_(peers), copy_of_(peers.gather<Fingerprint>({&own, 1})) {
    distinct_ = copy_of_;
    std::ranges::sort(distinct_);
    distinct_.erase(std::unique(distinct_.begin(), distinct_.end()), distinct_.end());
  }

  bool are_one() const { return distinct_.size() == 1; }
  int rank_at(std::int64_t place) const {
    return static_cast<int>(place % peers_.expert_ranks * peers_.tensor_ranks + place / peers_.expert_ranks);
  }

  /// Whether the job with this number falls to this rank, among those that have its copy.
  bool is_mine(int job) const {
    const Fingerprint own = copy_of_[place()];
    return job % std::ranges::count(copy_of_, own) == std::count(copy_of_.begin(), copy_of_.begin() + place(), own);
  }

  /// For each expert, and last for the rest of the layer: whether it must be hashed in full in this rank's copy.
  std::vector<bool> needed(const Placement& placement, int experts) const {
    const auto own = std::ranges::find(distinct_, copy_of_[place()]);
    const Fingerprint next = own + 1 == distinct_.end() ? distinct_.front() : own[1];
    std::vector<bool> needed(experts + 1);
    needed.back() = true;
    for (int other = 0; other < peers_.size(); ++other) {
      if (copy_of_[other] != *own && copy_of_[other] != next) continue;
      for (const int expert : placement.lists[other % peers_.expert_ranks]) needed[expert] = true;
    }
    return needed;
  }

 private:
  int place() const { return peers_.tensor_rank * peers_.expert_ranks + peers_.expert_rank; }

  const Peers& peers_;
  std::vector<Fingerprint> copy_of_;
  std::vector<Fingerprint> distinct_;
};

void compare(const std::vector<Hashes>& all, int experts, Fingerprint Hashes::*field, const Copies& copies) {
  const int parts = experts + 1;
  std::vector<std::int64_t> first_known(parts, -1);
  for (std::int64_t index = 0; index < std::ssize(all); ++index) {
    if (all[index].*field == 0) continue;
    const std::int64_t part = index % parts;
    if (first_known[part] < 0) first_known[part] = index;
    if (all[index].*field == all[first_known[part]].*field) continue;
    throw SharedError(ErrorCode::kInvalidArgument,
                      text("the ranks differ: ranks {} and {} read different checkpoints, which disagree {}",
                           copies.rank_at(first_known[part] / parts), copies.rank_at(index / parts),
                           part < experts ? text("in expert {}", part) : "outside the routed experts"));
  }
}

}  // namespace

void compare_checkpoints(formats::CheckpointFiles& files, const Peers& peers, const Placement& placement, int threads) {
  const Copies copies(peers, files.identity());
  if (copies.are_one()) return;

  const int experts = files.experts();
  const std::vector<bool> needed = copies.needed(placement, experts);
  std::vector<Hashes> own(needed.size());
  for (int part = 0, jobs = 0; part <= experts; ++part) {
    if (needed[part] && copies.is_mine(jobs++)) own[part].all = files.fingerprint(part, threads);
    if (copies.is_mine(part)) own[part].sample = files.sample(part);
  }
  files.stored().folder().check_unchanged();
  peers.agree(Step::kComparingFiles, {}, {});
  const std::vector<Hashes> all = peers.gather<Hashes>(own);
  compare(all, experts, &Hashes::all, copies);
  compare(all, experts, &Hashes::sample, copies);
}

}  // namespace moiety
