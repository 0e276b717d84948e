// Which adapter ids a pool has given out, and which slots they lead to: the host's copy of `SlotDirectory`.
#pragma once

#include <optional>
#include <vector>

#include "core/lookup.hpp"

namespace moiety {

/// A fresh id is one that the pool chooses. Those count up and are never repeated, so a request that still carries an
/// unloaded adapter's id cannot get another's. A caller may instead name an id: any below the number of slots, or one
/// that was given out before.
class AdapterIds {
 public:
  explicit AdapterIds(int slots);

  int slots() const { return static_cast<int>(id_of_slot_.size()); }
  int directory_size() const { return static_cast<int>(directory_.size()); }
  int position_of(int id) const { return id & (directory_size() - 1); }

  std::optional<int> slot_of(std::int64_t id) const;
  /// In order.
  std::vector<int> in_use() const;

  /// The lowest id from `first` on that has never been used, and that has a place in the directory.
  int fresh(int first = 0) const;
  /// The slot that `id` has, or would get. Throws if it can get none.
  int slot_for(int id) const;
  /// Throws unless a caller may name this id.
  void check_named(int id) const;

  /// If the id `is_fresh`, later fresh ids are above it.
  void add(int id, int slot, bool is_fresh);
  void remove(int id);

 private:
  std::vector<SlotDirectory::Entry> directory_;
  std::vector<int> id_of_slot_;
  std::vector<bool> named_;  // whether each id below the number of slots has ever been used
  int next_ = 0;
};

/// A tensor of one element that holds `id`, which is -1 or an id that a pool on that device has had. It is never freed,
/// since graphs read it.
TensorView constant_id(Device device, int id);

}  // namespace moiety
