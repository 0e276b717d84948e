// From a batch's ids to local experts and adapter slots: the one statement of which ids are valid.
#pragma once

#include <cstdint>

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

struct SlotLookup {
  Strided ids;
  Strided seg_indptr;
  Strided req_to_lora;
  Strided enabled;
  Strided ranks;
  const std::int32_t* occupied = nullptr;  // [slots]
  int slots = 0;

  SlotLookup() = default;
  SlotLookup(const AdapterChoice& choice, const std::int32_t* occupied_slots, int slot_count)
      : ids(choice.ids),
        seg_indptr(choice.seg_indptr),
        req_to_lora(choice.req_to_lora),
        enabled(choice.enabled),
        ranks(choice.ranks),
        occupied(occupied_slots),
        slots(slot_count) {}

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

  /// A slot, kNone or kInvalid. `enabled` and `ranks` may be shorter than the pool; later slots are not limited.
  MOIETY_HOST_DEVICE int checked(std::int64_t id) const {
    if (id == kNone) return kNone;
    if (id < 0 || id >= slots || occupied[id] == 0) return kInvalid;
    return id < enabled.rows && enabled.index(id) == 0 ? kNone : static_cast<int>(id);
  }
  MOIETY_HOST_DEVICE int slot_of(std::int64_t token) const { return checked(id_of(token)); }

  /// How many of the `stored` ranks of a slot's target this batch reads.
  MOIETY_HOST_DEVICE int rank_of(int slot, int stored) const {
    if (slot >= ranks.rows) return stored;
    const std::int64_t limit = ranks.index(slot);
    return limit < 0 ? 0 : limit < stored ? static_cast<int>(limit) : stored;
  }
};

}  // namespace moiety
