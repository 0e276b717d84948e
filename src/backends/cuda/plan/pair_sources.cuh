// The ways in which a block of the long plan finds the pairs of its own experts.
//
// scan(own, skipped) calls own(OwnPair) for each of them. In an expert set's first block it also calls skipped(pair,
// kNone or kInvalid) for each pair that has no expert. What it returns, summed over the block's threads, is the number
// of pairs that earlier blocks own. rescan(own) repeats the calls of `own`.
#pragma once

#include <algorithm>

#include "backends/cuda/plan/entries.cuh"
#include "core/expanded_ids.hpp"

namespace moiety::cuda {

inline constexpr int kMaxPlanThreads = 1024;
inline constexpr int kMaxBlockExperts = ceil_div(kMaxExperts, kMaxPlanBlocks - 1);

/// Room in shared memory for a block's own pairs.
struct PairList {
  struct alignas(8) Entry {
    unsigned pair;
    std::int16_t expert;
    std::int16_t slot;
  };

  Entry* entries;
  int capacity;
  int* count;  // zero at first. It may pass the capacity
};

/// A block's range of experts.
struct Share {
  const ExpertsParams& params;
  const ExpertSet& set;
  int first_expert;
  int experts;
  bool segments_valid;  // known once the previous kernel has finished
  PairList list;

  __device__ bool owns(int expert) const { return static_cast<unsigned>(expert - first_expert) < experts; }
  __device__ bool follows(int expert) const { return static_cast<unsigned>(expert) < first_expert; }
  /// A slot, kNone or kInvalid.
  __device__ int slot_of(int token) const { return check_slot(params.slots, segments_valid, token, params.faults); }
};

struct OwnPair {
  unsigned pair;
  int token;
  int expert;  // counted from the block's first
  int slot;
};

/// For decode, where latency is all: a thread keeps four choices of one token in registers.
class HeldPairs {
 public:
  static constexpr int kChoices = 4;

  static int threads_for(const ExpertsParams& params) {
    return params.tokens * ceil_div(std::max(params.sets[kRouted].top_k, 1), kChoices);
  }

  __device__ explicit HeldPairs(const Share& share) : share_(share) {
    const int top_k = share.set.top_k;
    const unsigned threads_each = ceil_div(top_k, kChoices);
    token_ = threadIdx.x / threads_each;
    first_choice_ = threadIdx.x % threads_each * kChoices;
    choices_ = token_ < share.params.tokens ? min(top_k - first_choice_, kChoices) : 0;
    if (choices_ == 0) return;
    if (share.set.lookup.ids) prefetch_to_l2(address_of(share.set.lookup.ids, token_, first_choice_));
    if (share.params.slots.ids) prefetch_to_l2(address_of(share.params.slots.ids, token_, 0));
  }

  template <class Own, class Skipped>
  __device__ int scan(Own own, Skipped skipped) {
    if (choices_ > 0) prefetch_token(share_.params, token_);
    int experts[kChoices];
    read_experts(experts);
    if (choices_ > 0) slot_ = share_.slot_of(token_);
    unsigned without_expert = 0;
    int earlier = 0;
#pragma unroll
    for (int i = 0; i < kChoices; ++i) {
      own_ |= share_.owns(experts[i]) << i;
      own_experts_ |= (experts[i] - share_.first_expert & 0xFFU) << 8 * i;
      without_expert |= (i < choices_ && experts[i] < 0) << i;
      earlier += share_.follows(experts[i]);
    }
    rescan(own);
    if (without_expert != 0 && share_.first_expert == 0) {
      unsigned invalid = 0;
#pragma unroll
      for (int i = 0; i < kChoices; ++i) invalid |= (experts[i] == kInvalid) << i;
      for_each_bit(without_expert,
                   [&](int i) { skipped(first_pair() + i, (invalid >> i & 1) != 0 ? kInvalid : kNone); });
    }
    return earlier;
  }

  template <class Own>
  __device__ void rescan(Own own) const {
    for_each_bit(own_, [&](int i) {
      own({first_pair() + i, token_, static_cast<int>(own_experts_ >> 8 * i & 0xFF), slot_});
    });
  }

 private:
  __device__ unsigned first_pair() const { return token_ * share_.set.top_k + first_choice_; }

  // Every load is issued before the first is used.
  __device__ void read_experts(int (&experts)[kChoices]) const {
    const ExpertLookup& lookup = share_.set.lookup;
    const Strided& ids = lookup.ids;
    const std::int64_t first = ids.offset(token_, first_choice_);
    std::int64_t given[kChoices];
    const auto load = [&](const auto* from) {
#pragma unroll
      for (int i = 0; i < kChoices; ++i) given[i] = i < choices_ ? from[first + i * ids.column_stride] : kNone;
    };
    if (!ids) {
#pragma unroll
      for (int i = 0; i < kChoices; ++i) experts[i] = i < choices_ ? 0 : kNone;
      return;
    }
    if (ids.dtype == DType::kI32) {
      load(static_cast<const std::int32_t*>(ids.data));
    } else {
      load(static_cast<const std::int64_t*>(ids.data));
    }
    // Apart, so that a batch without a map does not jump over four lookups.
    if (lookup.map) {
#pragma unroll
      for (int i = 0; i < kChoices; ++i) experts[i] = lookup.local(given[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kChoices; ++i) experts[i] = checked_expert(share_.set, given[i]);
    }
  }

  const Share& share_;
  int token_;
  int first_choice_;
  int choices_;
  int slot_ = kNone;
  unsigned own_ = 0;          // a bit for each choice
  unsigned own_experts_ = 0;  // a byte for each choice
};

/// For prefill: any number of pairs. It lists the block's own, so that all threads then look their adapters up at once,
/// and a rescan need not read the batch again. If they outgrow the list, it does without.
class SiftedPairs {
 public:
  __device__ explicit SiftedPairs(const Share& share) : share_(share), set_(share.set), list_(share.list) {}

  template <class Own, class Skipped>
  __device__ int scan(Own own, Skipped skipped) const {
    const int earlier = visit(share_.first_expert == 0, [&](unsigned pair) {
      const int index = atomicAdd(list_.count, 1);
      if (index < list_.capacity) {
        list_.entries[index].pair = pair;
      } else {
        look_up(pair, own, skipped);
      }
    });
    __syncthreads();
    for_each_entry([&](PairList::Entry& entry) {
      entry.expert = kNone;
      look_up(
          entry.pair,
          [&](const OwnPair& found) {
            entry = {found.pair, static_cast<std::int16_t>(found.expert), static_cast<std::int16_t>(found.slot)};
            own(found);
          },
          skipped);
    });
    return earlier;
  }

  template <class Own>
  __device__ void rescan(Own own) const {
    if (*list_.count > list_.capacity) {
      visit(false, [&](unsigned pair) { look_up(pair, own, [](unsigned /*pair*/, int /*expert*/) {}); });
      return;
    }
    for_each_entry([&](const PairList::Entry& entry) {
      if (entry.expert >= 0) own({entry.pair, static_cast<int>(entry.pair / set_.top_k), entry.expert, entry.slot});
    });
  }

 private:
  template <class Visit>
  __device__ void for_each_entry(Visit visit) const {
    const int listed = min(*list_.count, list_.capacity);
#pragma unroll 1
    for (int index = threadIdx.x; index < listed; index += blockDim.x) visit(list_.entries[index]);
  }

  template <class Own, class Skipped>
  __device__ void look_up(unsigned pair, Own own, Skipped skipped) const {
    const int token = pair / set_.top_k;
    prefetch_token(share_.params, token);
    const int expert = set_.lookup.ids ? set_.lookup.local(set_.lookup.ids.index(token, pair - token * set_.top_k)) : 0;
    if (expert >= 0) {
      own({pair, token, expert - share_.first_expert, share_.slot_of(token)});
    } else {
      skipped(pair, expert);
    }
  }

  /// Calls take(pair) for the block's own, and if asked for those without an expert.
  template <class Take>
  __device__ int visit(bool with_skipped, Take take) const {
    const ExpertLookup& lookup = set_.lookup;
    const Strided& ids = lookup.ids;
    const auto with = [&](auto read) { return sift(read, with_skipped, take); };
    const bool dense = ids && !lookup.map && ids.column_stride == 1 && ids.row_stride == set_.top_k;
    if (dense && ids.dtype == DType::kI32) {
      return with(
          [&](unsigned pair) { return checked_expert(set_, static_cast<const std::int32_t*>(ids.data)[pair]); });
    }
    if (dense) {
      return with(
          [&](unsigned pair) { return checked_expert(set_, static_cast<const std::int64_t*>(ids.data)[pair]); });
    }
    return with([&](unsigned pair) { return ids ? lookup.local(ids.index(pair / set_.top_k, pair % set_.top_k)) : 0; });
  }

  // Most pairs belong to other blocks. Sifting sixteen at a time keeps many loads in flight and the warp converged.
  template <class Read, class Take>
  __device__ int sift(Read read, bool with_skipped, Take take) const {
    constexpr int kBatch = 16;
    int earlier = 0;
    for (unsigned first = threadIdx.x; first < set_.rows; first += kBatch * blockDim.x) {
      unsigned chosen = 0;
      const auto look_at = [&](int i, int expert) {
        chosen |= static_cast<unsigned>(share_.owns(expert) || (with_skipped && expert < 0)) << i;
        earlier += share_.follows(expert);
      };
      if (first + (kBatch - 1) * blockDim.x < set_.rows) {
        int experts[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) experts[i] = read(first + i * blockDim.x);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) look_at(i, experts[i]);
      } else {
#pragma unroll 4
        for (int i = 0; first + i * blockDim.x < set_.rows; ++i) look_at(i, read(first + i * blockDim.x));
      }
      for_each_bit(chosen, [&](int i) { take(first + i * blockDim.x); });
    }
    return earlier;
  }

  const Share& share_;
  const ExpertSet& set_;
  const PairList& list_;
};

/// The rows of slabs that are in use, each a pair. It never touches a masked one, so none counts as skipped.
class SlabRows {
 public:
  __device__ explicit SlabRows(const Share& share) : share_(share), lookup_(share.set.lookup) {}

  template <class Own, class Skipped>
  __device__ int scan(Own own, Skipped /*skipped*/) const {
    int earlier = 0;
    for (int slab = threadIdx.x; slab < share_.first_expert; slab += blockDim.x) earlier += count_of(slab);
    rescan(own);
    return earlier;
  }

  // A slab mostly has few rows, so the block's threads are divided evenly among its slabs.
  template <class Own>
  __device__ void rescan(Own own) const {
    const unsigned team = blockDim.x / share_.experts;
    const int expert = threadIdx.x / team;
    if (expert >= share_.experts) return;
    const int slab = share_.first_expert + expert;
    const int first = slab * lookup_.slab_rows;
    for (int token = first + threadIdx.x % team, end = first + count_of(slab); token < end; token += team) {
      own({static_cast<unsigned>(token), token, expert, share_.slot_of(token)});
    }
  }

 private:
  __device__ int count_of(int slab) const {
    const std::int64_t count = lookup_.slab_counts.index(slab);
    if (fits_slab(count, lookup_.slab_rows)) return static_cast<int>(count);
    report(share_.params.faults, kOverCapacity);
    return count < 0 ? 0 : lookup_.slab_rows;
  }

  const Share& share_;
  const ExpertLookup& lookup_;
};

}  // namespace moiety::cuda
