#pragma once

#include <bit>
#include <cstdint>
#include <numeric>
#include <vector>

#include "core/lookup.hpp"

namespace moiety::test {

/// A pool's directory made by hand.
struct SlotTables {
  /// `id_of_slot` has kNone for a free slot.
  explicit SlotTables(const std::vector<int>& id_of_slot)
      : slots(static_cast<int>(id_of_slot.size())),
        places(2 * static_cast<int>(std::bit_ceil(id_of_slot.size()))),
        words(2 * places + slots + 1, kNone) {
    for (int slot = 0; slot < slots; ++slot) {
      const int id = words[2 * places + slot] = id_of_slot[slot];
      if (id == kNone) continue;
      words[id % places * 2] = id;
      words[id % places * 2 + 1] = slot;
    }
  }
  /// With id i in slot i.
  explicit SlotTables(int count) : SlotTables(counting_to(count)) {}

  SlotDirectory at(const void* copy) const {
    return {static_cast<const SlotDirectory::Entry*>(copy), static_cast<const std::int32_t*>(copy) + 2 * places, slots,
            places - 1};
  }
  SlotDirectory on_host() const { return at(words.data()); }

  int slots;
  int places;
  std::vector<std::int32_t> words;

 private:
  static std::vector<int> counting_to(int count) {
    std::vector<int> ids(count);
    std::iota(ids.begin(), ids.end(), 0);
    return ids;
  }
};

}  // namespace moiety::test
