// From a batch's ids to local experts and adapter slots: the one statement of which ids are valid.
#pragma once

#include <cstdint>

#include "core/faults.hpp"
#include "core/strided.hpp"
#include "moiety/batch.hpp"

namespace moiety {

inline constexpr int kNone = -1;
inline constexpr int kInvalid = -2;

struct ExpertLookup {
  Strided ids;
  Strided map;
  Strided slab_counts;
  int slab_rows = 0;
  int local_experts = 0;

  ExpertLookup() = default;
  ExpertLookup(const Batch& batch, std::int64_t experts)
      : ids(batch.routing.ids),
        map(batch.expert_map),
        slab_counts(batch.slab_counts),
        slab_rows(slab_counts && experts > 0 ? static_cast<int>(batch.input.shape[0] / experts) : 0),
        local_experts(static_cast<int>(experts)) {}

  /// Whether the batch names experts at all.
  MOIETY_HOST_DEVICE bool any() const { return ids || slab_counts; }

  /// A local expert, kNone or kInvalid.
  MOIETY_HOST_DEVICE int local(std::int64_t id) const {
    if (map && id >= 0) {
      if (id >= map.rows) return kInvalid;
      id = map.index(id);
    }
    return id >= kNone && id < local_experts ? static_cast<int>(id) : kInvalid;
  }
  MOIETY_HOST_DEVICE int expert_of(std::int64_t token, int choice) const {
    if (!slab_counts) return local(ids.index(token, choice));
    const int slab = static_cast<int>(token) / slab_rows;
    return choice == 0 && token - std::int64_t{slab} * slab_rows < slab_counts.index(slab) ? slab : kNone;
  }
};

/// The table that leads from an adapter's id to its slot in the pool. Ids are never reused, and slots are, so an entry
/// says which id it is for: a stale id then finds no adapter, whoever has taken its slot.
struct SlotDirectory {
  struct alignas(8) Entry {
    std::int32_t id = kNone;
    std::int32_t slot = kNone;
  };

  const Entry* entries = nullptr;            // [mask + 1], at id & mask
  const std::int32_t* id_of_slot = nullptr;  // [slots + 1]: kNone for a free slot. For the last, see `has_unchecked`
  int slots = 0;
  int mask = 0;

  /// Of both tables, which lie end to end.
  MOIETY_HOST_DEVICE int bytes() const {
    return slots == 0 ? 0 : static_cast<int>((mask + 1) * sizeof(Entry) + (slots + 1) * sizeof(std::int32_t));
  }
  /// A slot, or kInvalid. `id` is not kNone.
  MOIETY_HOST_DEVICE int slot_of(std::int64_t id) const {
    if (slots == 0) return kInvalid;
    const Entry entry = entries[id & mask];
    return entry.id == id ? entry.slot : kInvalid;
  }
  /// Whether some adapter's values come from the caller's memory, where they may have turned to NaN since it was
  /// loaded.
  MOIETY_HOST_DEVICE bool has_unchecked() const { return slots > 0 && id_of_slot[slots] > 0; }
};

struct SlotLookup {
  Strided ids;
  Strided seg_indptr;
  Strided req_to_lora;
  Strided enabled;
  Strided ranks;
  SlotDirectory pool;
  int tokens = 0;

  SlotLookup() = default;
  SlotLookup(const AdapterChoice& choice, std::int64_t token_count, const SlotDirectory& directory = {})
      : ids(choice.ids),
        seg_indptr(choice.seg_indptr),
        req_to_lora(choice.req_to_lora),
        enabled(choice.enabled),
        ranks(choice.ranks),
        pool(directory),
        tokens(static_cast<int>(token_count)) {}

  /// Whether the batch can name an adapter at all.
  MOIETY_HOST_DEVICE bool any() const { return ids || req_to_lora; }

  /// The id as the caller gave it. A token outside every request has none.
  MOIETY_HOST_DEVICE std::int64_t id_of(std::int64_t token) const {
    if (ids) return ids.index(token);
    if (!req_to_lora || token < seg_indptr.index(0)) return kNone;
    std::int64_t low = 0;
    std::int64_t high = req_to_lora.rows;
    while (low < high) {
      const std::int64_t middle = (low + high) / 2;
      if (seg_indptr.index(middle + 1) <= token) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low < req_to_lora.rows ? req_to_lora.index(low) : kNone;
  }

  /// Whether a request runs from `begin` to `end` within the batch.
  MOIETY_HOST_DEVICE bool is_segment(std::int64_t begin, std::int64_t end) const {
    return begin >= 0 && begin <= end && end <= tokens;
  }
  /// Whether the token lies between the bounds of a request that falls or leaves the batch, so that its adapter is
  /// unknown. It reads every entry of `seg_indptr`.
  MOIETY_HOST_DEVICE bool is_in_bad_segment(std::int64_t token) const {
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int request = 0; request < req_to_lora.rows; ++request) {
      const std::int64_t begin = seg_indptr.index(request);
      const std::int64_t end = seg_indptr.index(request + 1);
      if (!is_segment(begin, end) && (begin <= token) != (end <= token)) return true;
    }
    return false;
  }
  MOIETY_HOST_DEVICE std::int64_t id_or_invalid(std::int64_t token) const {
    return is_in_bad_segment(token) ? kInvalid : id_of(token);
  }

  /// `enabled` and `ranks` are indexed by id, and may leave out ids below the pool's capacity, which are then not
  /// limited. A higher id has outgrown a table that was meant to cover every adapter.
  MOIETY_HOST_DEVICE bool outgrows_tables(std::int64_t id) const {
    return id >= pool.slots && ((enabled.rows > 0 && id >= enabled.rows) || (ranks.rows > 0 && id >= ranks.rows));
  }

  /// A slot, kNone or kInvalid.
  MOIETY_HOST_DEVICE int checked(std::int64_t id) const {
    if (id == kNone) return kNone;
    if (outgrows_tables(id)) return kInvalid;
    const int slot = pool.slot_of(id);
    return id >= 0 && id < enabled.rows && enabled.index(id) == 0 && slot >= 0 ? kNone : slot;
  }
  MOIETY_HOST_DEVICE int slot_of(std::int64_t token) const { return checked(id_of(token)); }

  /// The LoRA rank that this batch reads of a slot's factors, whose own is `stored`.
  MOIETY_HOST_DEVICE int rank_of(int slot, int stored) const {
    if (ranks.rows == 0) return stored;
    // An adapter's slot usually equals its id, so this guesses that, and the two loads need not wait for each other.
    std::int64_t limit = slot < ranks.rows ? ranks.index(slot) : stored;
    if (const int id = pool.id_of_slot[slot]; id != slot) limit = id < ranks.rows ? ranks.index(id) : stored;
    return limit < 0 ? 0 : limit < stored ? static_cast<int>(limit) : stored;
  }
};

}  // namespace moiety
