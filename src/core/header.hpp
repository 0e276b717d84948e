// The header with which every collective step begins, and how the ranks' headers are compared.
//
// Ranks that disagree about a step would hang in transfers that do not match, or add up wrong sums. So each first sends
// a header, with a value or a hash for each thing that must be equal. All headers have one size, so their exchange
// matches whatever the ranks are doing. A rank all-gathers the headers of its tensor group, merges any difference into
// its own header, and does the same over its expert group. Every rank then holds the same verdict.
#pragma once

#include <cstdint>

#include "core/fingerprint.hpp"

namespace moiety {

enum class Step : std::uint64_t {
  kMaking,
  kComparingFiles,
  kChangingAdapters,
  kWholeCall,
  kDispatch,
  kRunExperts,
  kCombine,
};

/// What the ranks may differ in. Where they differ in several, the verdict names the first.
enum class Topic : std::uint32_t {
  // If the ranks differ in one of these, their next messages would not match.
  kLostHeader,
  kFailure,  // of a rank, before the step
  kStep,
  kLayout,  // all options of the layer that decide its messages
  kOpenCall,
  kTokens,
  kTokenCounts,
  kHasAdapterIds,
  kOverCapacity,
  // If they differ only in these, their messages match, but the sums are wrong.
  kLayer,
  kClaim,
  kSliceClaim,  // of a tensor group
  kWeightUpdates,
  kWeights,
  kAdapters,
  kSliceAdapters,  // of a tensor group
  kReplicas,
  kInput,
  kAdapterIds,
  kRouting,
  kNothing,
};
inline constexpr int kTopics = static_cast<int>(Topic::kNothing);

/// The first difference between two ranks.
struct Verdict {
  Topic topic = Topic::kNothing;
  std::int32_t ranks[2] = {};
  std::uint64_t values[2] = {};

  MOIETY_HOST_DEVICE bool differs() const { return topic != Topic::kNothing; }
};

struct Header {
  enum Flag : std::uint32_t {
    kCommitted = 1,  // the rank cannot stop after the header: its transfers are queued, or under way
    kStops = 2,      // its host reads the verdict, and goes no further if the ranks differ
    kTooLong = 4,    // it has more tokens than the capacity
  };

  /// Each must be equal on all ranks, except that for kReplicas, which must add up to zero over them.
  std::uint64_t values[kTopics] = {};
  std::uint32_t flags = 0;
  std::int32_t rank = 0;
  Verdict verdict;

  MOIETY_HOST_DEVICE std::uint64_t& operator[](Topic topic) { return values[static_cast<int>(topic)]; }
  MOIETY_HOST_DEVICE std::uint64_t operator[](Topic topic) const { return values[static_cast<int>(topic)]; }
};

/// A verdict that a kernel writes to host memory, where the host polls it without waiting for the stream.
struct Notice {
  std::uint32_t posted = 0;
  Verdict verdict;

  /// The kernel writes the verdict and then, after a fence, sets `posted`. The host reads them in the other order. A
  /// later verdict is dropped until the host has cleared `posted`, so it never reads one that is half written.
  MOIETY_HOST_DEVICE void post(const Verdict& found) {
    volatile std::uint32_t& flag = posted;
    if (flag != 0) return;
    verdict = found;
#ifdef __CUDA_ARCH__
    __threadfence_system();
    flag = 1;
#else
    __atomic_store_n(&posted, 1, __ATOMIC_RELEASE);
#endif
  }
};

/// Where the verdicts of one communicator go.
struct Notices {
  Notice halt;     // the ranks are out of step for good
  Notice spoiled;  // a call went ahead though they differ, and its output is NaN
};

/// One round: merges the headers that a group's ranks have sent into this rank's.
struct Comparison {
  static constexpr int kMaxGroups = 2;

  Header* own = nullptr;
  const Header* all = nullptr;
  int ranks = 0;
  bool tensor_group = false;
  bool last = false;
  // The last round publishes the verdict: to the call through `spoiled`, and to each communicator's flag on the device
  // and its notices on the host.
  std::uint32_t* spoiled = nullptr;
  std::uint32_t* halted[kMaxGroups] = {};
  Notices* notices[kMaxGroups] = {};

  /// A sort key for the first difference that `rank` shows. The least key over all ranks picks the verdict: the
  /// earliest topic, then a verdict from the earlier round before a new one, then the lowest rank.
  MOIETY_HOST_DEVICE std::uint32_t precedence(int rank) const {
    const auto pack = [&](Topic topic, bool is_new) {
      return static_cast<std::uint32_t>(topic) << 25 | (is_new ? 1U : 0U) << 24 | static_cast<std::uint32_t>(rank);
    };
    const Header& header = all[rank];
    if (header.rank < 0) return pack(Topic::kLostHeader, true);  // an aborted transfer leaves every bit set
    Topic first = Topic::kNothing;
    for (int index = kTopics - 1; index >= 0; --index) {
      const auto topic = static_cast<Topic>(index);
      const bool of_slices = topic == Topic::kSliceClaim || topic == Topic::kSliceAdapters;
      const bool compared = topic != Topic::kReplicas && (tensor_group || !of_slices);
      if (header[topic] != all[0][topic] && compared) first = topic;
    }
    return first < header.verdict.topic ? pack(first, true) : pack(header.verdict.topic, false);
  }

  /// Takes the least precedence, the union of the flags, and the sum for kReplicas.
  MOIETY_HOST_DEVICE void conclude(std::uint32_t least, std::uint32_t flags, std::uint64_t replicas) const {
    const auto topic = static_cast<Topic>(least >> 25);
    const Header& odd = all[least & 0xFFFFFF];
    Verdict verdict = odd.verdict;
    if ((least >> 24 & 1) != 0) verdict = {topic, {all[0].rank, odd.rank}, {all[0][topic], odd[topic]}};

    const bool committed = (flags & Header::kCommitted) != 0;
    if (last && replicas != 0 && verdict.topic > Topic::kReplicas) verdict = {Topic::kReplicas};
    if (last && committed && (flags & Header::kTooLong) != 0 && verdict.topic > Topic::kOverCapacity) {
      verdict = {Topic::kOverCapacity};
    }
    own->verdict = verdict;
    own->flags = flags;
    (*own)[Topic::kReplicas] = replicas;
    if (!last || !verdict.differs()) return;

    *spoiled = 1;
    // If no rank is committed, each host reads the verdict and throws. If the committed transfers still match and no
    // rank stops, they go ahead, and only the output is lost. Otherwise, and after a lost header, the next messages
    // would not match, so the communicators halt for good.
    const bool same_messages = verdict.topic >= Topic::kLayer && (flags & Header::kStops) == 0;
    if (verdict.topic != Topic::kLostHeader && (!committed || same_messages)) {
      if (committed) notices[0]->spoiled.post(verdict);
      return;
    }
    for (int group = 0; group < kMaxGroups && notices[group] != nullptr; ++group) {
      *halted[group] = 1;
      notices[group]->halt.post(verdict);
    }
  }
};

}  // namespace moiety
