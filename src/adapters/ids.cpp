#include "adapters/ids.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <map>
#include <numeric>
#include <tuple>

#include "core/fork.hpp"
#include "core/tensor_checks.hpp"
#include "core/text.hpp"
#include "core/upload.hpp"

namespace moiety {
namespace {

constexpr int kLastId = std::numeric_limits<int>::max() - 1;

}  // namespace

// The directory is a hash table without probing, at least twice as large as the pool. Its first `slots` places are kept
// for the ids of the same numbers, which a caller may name at any time. Larger ids share the other places, of which
// there are enough for a full pool, and `fresh` skips an id whose place is taken.
AdapterIds::AdapterIds(int slots)
    : directory_(2 * std::bit_ceil(static_cast<unsigned>(slots))), id_of_slot_(slots, kNone), named_(slots) {}

std::optional<int> AdapterIds::slot_of(std::int64_t id) const {
  if (id < 0 || id > kLastId) return std::nullopt;
  const SlotDirectory::Entry& entry = directory_[position_of(static_cast<int>(id))];
  return entry.id == id ? std::optional(entry.slot) : std::nullopt;
}

std::vector<int> AdapterIds::in_use() const {
  std::vector<int> ids = id_of_slot_;
  std::erase(ids, kNone);
  std::ranges::sort(ids);
  return ids;
}

int AdapterIds::fresh(int first) const {
  if (std::ranges::count(id_of_slot_, kNone) == 0) {
    fail(ErrorCode::kInvalidArgument, "all {} adapter slots are full: unload one, or raise max_adapters", slots());
  }
  for (int id = std::max(first, next_); id <= kLastId; ++id) {
    if (id < slots() ? !named_[id] : position_of(id) >= slots() && directory_[position_of(id)].id == kNone) return id;
  }
  fail(ErrorCode::kInvalidArgument, "this layer has given out all of its adapter ids; name one to use it again");
}

void AdapterIds::check_named(int id) const { check_range("adapter id", id, 0, std::max(slots(), next_) - 1); }

int AdapterIds::slot_for(int id) const {
  if (const std::optional<int> slot = slot_of(id)) return *slot;
  const auto lowest_free = std::ranges::find(id_of_slot_, kNone);
  if (lowest_free == id_of_slot_.end()) {
    fail(ErrorCode::kInvalidArgument, "all {} adapter slots are full: unload one, or raise max_adapters", slots());
  }
  if (const int holder = directory_[position_of(id)].id; holder != kNone) {
    fail(ErrorCode::kInvalidArgument, "adapter id: {} cannot be used again while {} is loaded; take a fresh id", id,
         holder);
  }
  // An adapter gets the slot with its id's number if that is free. `SlotLookup::rank_of` then has one dependent load
  // fewer.
  return id < slots() && id_of_slot_[id] == kNone ? id : static_cast<int>(lowest_free - id_of_slot_.begin());
}

void AdapterIds::add(int id, int slot, bool is_fresh) {
  directory_[position_of(id)] = {id, slot};
  id_of_slot_[slot] = id;
  if (id < slots()) named_[id] = true;
  if (is_fresh) next_ = id + 1;
}

void AdapterIds::remove(int id) {
  id_of_slot_[directory_[position_of(id)].slot] = kNone;
  directory_[position_of(id)] = {};
}

TensorView constant_id(Device device, int id) {
  constexpr std::int64_t kPageIds = 4096;
  struct Pages {
    BriefMutex mutex;
    std::map<std::tuple<DeviceKind, int, std::int64_t>, Tensor> by_place;
  };
  Pages& pages = process_wide([] { return Pages(); });
  const std::int64_t page = (std::int64_t{id} + 1) / kPageIds;
  const std::int64_t first = page * kPageIds - 1;
  const std::lock_guard lock(pages.mutex);
  Tensor& ids = pages.by_place[{device.kind, device.index, page}];
  if (!ids.view().defined()) {
    std::vector<std::int32_t> values(kPageIds);
    std::iota(values.begin(), values.end(), first);
    ids = upload(values, device);
  }
  return ids.view().slice(0, id - first, 1);
}

}  // namespace moiety
