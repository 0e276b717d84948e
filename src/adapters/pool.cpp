#include "adapters/pool.hpp"

#include <algorithm>
#include <utility>

#include "adapters/follow.hpp"
#include "core/arena.hpp"
#include "core/text.hpp"

namespace moiety {
namespace {

using Staged = detail::StagedAdapter;

bool is_loaded(const Staged& slot) { return slot.pool != nullptr; }

}  // namespace

AdapterPool::Impl::Impl(const AdapterRules& rules, int capacity, int threads, SwapLock& forwards)
    : threads(threads),
      rules_(rules),
      runtime_(runtime_of(rules.device)),
      forwards_(forwards),
      half_maker_(rules),
      ids_(capacity),
      slots_(capacity) {
  // This allocates on its first use, which must not be a call that a CUDA graph is capturing.
  constant_id(rules.device, kNone);
  if (capacity == 0) return;
  tables_ = Tensor(DType::kU8, rules.device, {static_cast<std::int64_t>(lay_out_tables(nullptr))});
  lay_out_tables(tables_.view().data);
  runtime_.fill(tables_.view().data, 0, tables_.bytes(), {});
  runtime_.fill(directory_, 0xFF, directory().bytes(), {});  // kNone
  runtime_.synchronize({});
}

std::size_t AdapterPool::Impl::lay_out_tables(void* memory) {
  Arena arena(memory);
  directory_ = reinterpret_cast<SlotDirectory::Entry*>(arena.take<std::byte>(directory().bytes()));
  if (memory != nullptr) id_of_slot_ = reinterpret_cast<std::int32_t*>(directory_ + ids_.directory_size());
  followed_ = arena.take<const FollowedFactors*>(capacity());
  for (int target = 0; target < kTargets; ++target) {
    if (rules_.targets[target].experts == 0) continue;
    table_of_[target] = arena.take<Factors>(capacity());
    if (rules_.shards(target)) halves_of_[target] = {arena.take<Factors>(capacity()), arena.take<Factors>(capacity())};
  }
  return arena.used();
}

void AdapterPool::Impl::check(const Adapter& adapter) const {
  if (origin != nullptr) origin->check(adapter);
  rules_.check(adapter);
}

void AdapterPool::Impl::refuse_open_calls() const {
  if (holdings == nullptr || holdings->peers().open_calls == 0) return;
  fail(ErrorCode::kInvalidArgument, "adapters and weights cannot change between a call's dispatch and its combine");
}

Claim AdapterPool::Impl::describe(const Adapter& adapter, bool in_place, Stream stream) const {
  return holdings == nullptr ? Claim() : holdings->describe(adapter, in_place, stream);
}

void AdapterPool::Impl::check_change(Stream stream) const {
  if (capacity() == 0) fail(ErrorCode::kInvalidArgument, "this layer takes no adapters: its max_adapters is 0");
  forwards_.refuse_reentry();
  refuse_open_calls();
  if (runtime_.is_capturing(stream)) {
    fail(ErrorCode::kInvalidArgument, "adapters cannot change during a CUDA graph's capture; do it between replays");
  }
}

Staged AdapterPool::Impl::pack(const Adapter& adapter, Stream stream) const {
  const auto bytes = static_cast<std::int64_t>(PackedAdapter(adapter, rules_).bytes());
  const Tensor buffer = bytes == 0 ? Tensor() : Tensor(DType::kU8, rules_.device, {bytes});
  const PackedAdapter packed(adapter, rules_, buffer.view().data);
  for (const Transfer& transfer : packed.transfers()) copy(transfer.to, transfer.from, stream);
  return {.pool = this, .entries = packed.entries(), .buffer = buffer};
}

Staged AdapterPool::Impl::stage(const Adapter& adapter, Stream stream) const {
  check_change(stream);
  check(adapter);
  check_finite_as(rules_.dtype, adapter, rules_.output_names, stream);
  Staged staged = pack(adapter, stream);
  staged.claim = describe(adapter, false, stream);
  runtime_.synchronize(stream);  // because the commit may run on another stream
  return staged;
}

// An adapter of the same size overwrites the old one, which saves an allocation. A copy between devices may fail
// half-way, for lack of staging memory, so it goes to a new buffer and a failure leaves the old adapter whole.
bool AdapterPool::Impl::fits_over(const PackedAdapter& adapter, const Tensor& buffer) const {
  const auto is_local = [&](const Transfer& transfer) { return transfer.from.device == rules_.device; };
  return adapter.bytes() == buffer.bytes() && std::ranges::all_of(adapter.transfers(), is_local);
}

const Staged& AdapterPool::Impl::held_as(int id) const {
  const std::optional<int> slot = ids_.slot_of(id);
  if (!slot) fail(ErrorCode::kInvalidArgument, "adapter id: no adapter is loaded with id {}", id);
  return slots_[*slot];
}

Staged AdapterPool::Impl::stage_over(int id, const Adapter& adapter, Stream stream) {
  check_change(stream);
  check(adapter);
  const std::lock_guard change(*change_mutex_);
  const Tensor& buffer = held_as(id).buffer;
  const auto layout = std::make_shared<const PackedAdapter>(adapter, rules_, buffer.view().data);
  if (!fits_over(*layout, buffer)) return stage(adapter, stream);
  return {.pool = this,
          .entries = layout->entries(),
          .buffer = buffer,
          .transfers = layout->transfers(),
          .layout = layout,
          .claim = describe(adapter, false, stream)};
}

int AdapterPool::Impl::store(std::optional<int> id, const Adapter& adapter, Stream stream) {
  check_change(stream);
  check(adapter);
  check_finite_as(rules_.dtype, adapter, rules_.output_names, stream);

  // The commit leaves the old adapter's buffer in `staged`. Freeing that may wait for the device, so `staged` is
  // declared before the lock, and is destroyed after it is released.
  Staged staged;
  const std::lock_guard change(*change_mutex_);
  if (id) ids_.check_named(*id);
  const int slot = ids_.slot_for(id ? *id : ids_.fresh());  // a full pool is refused before anything is copied
  const Tensor& old_buffer = slots_[slot].buffer;
  const PackedAdapter over_old(adapter, rules_, old_buffer.view().data);
  if (fits_over(over_old, old_buffer)) {
    staged = {.pool = this, .entries = over_old.entries(), .buffer = old_buffer, .transfers = over_old.transfers()};
  } else {
    staged = pack(adapter, stream);
  }
  staged.claim = describe(adapter, false, stream);
  AdapterPool handle(*this);
  return commit_locked(std::array{detail::Commit{&handle, &staged, stream}}, id);
}

int AdapterPool::Impl::follow(std::optional<int> id, const Adapter& adapter, Stream stream) {
  check_change(stream);
  check(adapter);
  check_followable(PackedAdapter(adapter, rules_).transfers());
  Staged staged = pack(adapter, stream);
  staged.followed =
      upload_followed(PackedAdapter(adapter, rules_, staged.buffer.view().data).transfers(), rules_.device, stream);
  staged.unchecked = true;
  staged.claim = describe(adapter, true, stream);
  return commit_one(staged, id, stream);
}

void AdapterPool::Impl::attach(int id, const Adapter& adapter, Stream stream) {
  check_change(stream);
  check(adapter);
  Staged staged{.pool = this, .entries = entries_in_place(adapter, rules_), .unchecked = true};
  staged.claim = describe(adapter, true, stream);
  commit_one(staged, id, stream);
}

void AdapterPool::Impl::unload(int id, Stream stream) {
  Staged nothing;
  commit_one(nothing, id, stream);
}

detail::AdapterCopy AdapterPool::Impl::copy_to_host(int id, Stream stream) {
  check_change(stream);
  const std::lock_guard change(*change_mutex_);
  const Staged& held = held_as(id);
  if (held.unchecked || rules_.sharding.divides()) {
    fail(ErrorCode::kUnsupported, "adapter {} is sharded, or is read from its owner's memory", id);
  }
  if (held.buffer.bytes() == 0) return {};
  const Tensor storage(DType::kU8, {}, {static_cast<std::int64_t>(held.buffer.bytes())});
  copy(storage, held.buffer, stream);
  return {adapter_in_copy(held.entries, rules_, held.buffer.view().data, storage.view().data), storage};
}

int AdapterPool::Impl::commit_one(Staged& adapter, std::optional<int> id, Stream stream) {
  AdapterPool handle(*this);
  return commit(std::array{detail::Commit{&handle, &adapter, stream}}, id);
}

int AdapterPool::Impl::commit(std::span<const detail::Commit> commits, std::optional<int> id) {
  std::vector<Impl*> pools;
  for (const auto& [pool, adapter, stream] : commits) {
    pool->impl().check_change(stream);
    pools.push_back(&pool->impl());
  }
  std::ranges::sort(pools);  // all commits lock in the same order, so they cannot deadlock
  if (std::ranges::adjacent_find(pools) != pools.end()) fail(ErrorCode::kInvalidArgument, "a layer is given twice");
  std::vector<std::unique_lock<std::mutex>> locks;
  locks.reserve(pools.size());
  for (Impl* pool : pools) locks.emplace_back(*pool->change_mutex_);
  return commit_locked(commits, id);
}

int AdapterPool::Impl::commit_locked(std::span<const detail::Commit> commits, std::optional<int> named) {
  int id = named.value_or(0);
  // Raises `id` until a whole pass over the pools leaves it unchanged. It is then fresh in all of them.
  for (int earlier = kNone; !named && earlier != id;) {
    earlier = id;
    for (const detail::Commit& each : commits) id = each.pool->impl().ids_.fresh(id);
  }
  ShortList<int> slots;
  ShortList<SwapLock::Turn> turns;
  for (const auto& [handle, adapter, stream] : commits) {
    const Impl& pool = handle->impl();
    if (named) pool.ids_.check_named(id);
    if (!is_loaded(*adapter) && !pool.ids_.slot_of(id)) {
      fail(ErrorCode::kInvalidArgument, "adapter id: no adapter is loaded with id {}", id);
    }
    slots.push_back(pool.ids_.slot_for(id));
    turns.push_back({&pool.forwards_, stream});
    constant_id(pool.rules_.device, id);
    if (pool.holdings != nullptr) pool.holdings->announce(id, is_loaded(*adapter) ? &adapter->claim : nullptr, stream);
  }

  // All that can be refused has been, so either every pool changes or none does.
  const SwapLock::Changing between_forwards(turns);
  const std::shared_lock no_forks = hold_back_forks();
  for (std::size_t i = 0; i < commits.size(); ++i) {
    const auto& [handle, adapter, stream] = commits[i];
    handle->impl().write_tables(id, slots[i], *adapter, stream);
    handle->impl().install(id, slots[i], !named, *adapter);
  }
  return id;
}

void AdapterPool::Impl::write_tables(int id, int slot, const Staged& adapter, Stream stream) {
  const SlotDirectory::Entry entry = is_loaded(adapter) ? SlotDirectory::Entry{id, slot} : SlotDirectory::Entry{};
  const void* followed = adapter.followed.view().data;
  const auto unchecked = static_cast<std::int32_t>(std::ranges::count(slots_, true, &Staged::unchecked) -
                                                   int{slots_[slot].unchecked} + int{adapter.unchecked});
  ShortList<Patch, 4 + kTargets + kRoutedTargets> patches;
  patches.push_back({directory_ + ids_.position_of(id), &entry, sizeof(entry)});
  patches.push_back({id_of_slot_ + slot, &entry.id, sizeof(entry.id)});
  patches.push_back({id_of_slot_ + capacity(), &unchecked, sizeof(unchecked)});
  patches.push_back({static_cast<void*>(followed_ + slot), static_cast<const void*>(&followed), sizeof(followed)});
  std::array<Halves<Factors>, kRoutedTargets> halves;
  for (int target = 0; target < kTargets; ++target) {
    if (table_of_[target] == nullptr) continue;
    if (rules_.shards(target)) {
      halves[target] = half_maker_.halves_of(static_cast<Target>(target), adapter.entries[target]);
      patches.push_back({halves_of_[target].shrink + slot, &halves[target].shrink, sizeof(Factors)});
      patches.push_back({halves_of_[target].expand + slot, &halves[target].expand, sizeof(Factors)});
    } else {
      patches.push_back({table_of_[target] + slot, &adapter.entries[target], sizeof(Factors)});
    }
  }
  if (!adapter.transfers.empty()) runtime_.copy(adapter.transfers, stream);
  runtime_.patch(patches, stream);
}

void AdapterPool::Impl::install(int id, int slot, bool is_fresh, Staged& adapter) {
  const std::lock_guard lock(slots_mutex_);
  is_loaded(adapter) ? ids_.add(id, slot, is_fresh) : ids_.remove(id);
  adapter.transfers = {};
  adapter.layout = nullptr;
  adapter.since = ++now_.changes;
  std::swap(slots_[slot], adapter);
  now_.adapters = std::ranges::count_if(slots_, is_loaded);
  int ranks = 0;
  for (const Staged& each : slots_) {
    ranks += std::ranges::max(std::span(each.entries).first(kRoutedTargets), {}, &Factors::rank).rank;
  }
  mean_rank_ = ranks / std::max(static_cast<int>(now_.adapters), 1);
}

std::vector<int> AdapterPool::Impl::ids() const {
  const std::lock_guard lock(slots_mutex_);
  return ids_.in_use();
}

std::optional<int> AdapterPool::Impl::slot_of(std::int64_t id) const {
  const std::lock_guard lock(slots_mutex_);
  return ids_.slot_of(id);
}

AdapterPool::Impl::Mark AdapterPool::Impl::mark() const {
  const std::lock_guard lock(slots_mutex_);
  return now_;
}

bool AdapterPool::Impl::still_holds(Mark then) const {
  const std::lock_guard lock(slots_mutex_);
  const auto is_as_old = [&](const Staged& slot) { return is_loaded(slot) && slot.since <= then.changes; };
  return then.changes == now_.changes || std::ranges::count_if(slots_, is_as_old) == then.adapters;
}

std::optional<std::int64_t> AdapterPool::Impl::find_unloaded(const Strided& ids) const {
  const std::lock_guard lock(slots_mutex_);
  for (std::int64_t row = 0; row < ids.rows; ++row) {
    if (ids.index(row) != kNone && !ids_.slot_of(ids.index(row))) return row;
  }
  return std::nullopt;
}

std::size_t AdapterPool::Impl::bytes() const {
  const std::lock_guard lock(slots_mutex_);
  std::size_t sum = 0;
  for (const Staged& slot : slots_) sum += slot.buffer.bytes();
  return sum;
}

int AdapterPool::load(const Adapter& adapter, Stream stream) {
  return impl_->together(stream, [&] { return impl_->store(std::nullopt, adapter, stream); });
}
void AdapterPool::replace(int id, const Adapter& adapter, Stream stream) {
  impl_->together(stream, [&] { impl_->store(id, adapter, stream); });
}
void AdapterPool::attach(int id, const Adapter& adapter, Stream stream) {
  impl_->together(stream, [&] { impl_->attach(id, adapter, stream); });
}
void AdapterPool::unload(int id, Stream stream) {
  impl_->together(stream, [&] { impl_->unload(id, stream); });
}
int AdapterPool::capacity() const { return impl_->capacity(); }
std::vector<int> AdapterPool::ids() const { return impl_->ids(); }
std::size_t AdapterPool::bytes() const { return impl_->bytes(); }

std::size_t AdapterPool::bytes_for(const Adapter& adapter) const {
  impl_->check(adapter);
  return PackedAdapter(adapter, impl_->rules()).bytes();
}

}  // namespace moiety
