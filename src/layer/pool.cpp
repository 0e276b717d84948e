#include "layer/pool.hpp"

#include <algorithm>
#include <utility>

#include "core/arena.hpp"
#include "core/text.hpp"
#include "layer/tensor_checks.hpp"

namespace moiety {
namespace {

Claim describe_change(int id, bool occupied, const SlotEntries& entries, std::string_view sample) {
  Claim claim{text("step: {} an adapter\nadapter id: {}\n", occupied ? "loading" : "unloading", id)};
  for (int target = 0; target < kTargets; ++target) {
    // Other experts may have another rank, or no factors at all.
    (target < kRoutedTargets ? claim.in_tensor_group : claim.everywhere) +=
        text("rank and scale of the adapter's {}: {}, {}\n", name_of(static_cast<Target>(target)), entries[target].rank,
             entries[target].scale);
  }
  claim.everywhere += sample.empty() ? "adapter's file: none\n" : text("adapter's file: hash {:x}\n", hash_of(sample));
  return claim;
}

}  // namespace

AdapterPool::Impl::Impl(const AdapterRules& rules, int capacity, SwapLock& forwards)
    : rules_(rules), runtime_(runtime_of(rules.device)), forwards_(forwards), half_maker_(rules), slots_(capacity) {
  if (capacity == 0) return;
  tables_ = Tensor(DType::kU8, rules.device, {static_cast<std::int64_t>(lay_out_tables(nullptr))});
  lay_out_tables(tables_.view().data);
  runtime_.fill(tables_.view().data, 0, tables_.bytes(), {});
  runtime_.synchronize({});
}

std::size_t AdapterPool::Impl::lay_out_tables(void* memory) {
  Arena arena(memory);
  occupied_ = arena.take<std::int32_t>(capacity());
  for (int target = 0; target < kTargets; ++target) {
    if (rules_.targets[target].experts == 0) continue;
    table_of_[target] = arena.take<Factors>(capacity());
    if (rules_.shards(target)) halves_of_[target] = {arena.take<Factors>(capacity()), arena.take<Factors>(capacity())};
  }
  return arena.used();
}

void AdapterPool::Impl::check_change(std::optional<int> id, Stream stream) const {
  if (capacity() == 0) fail(ErrorCode::kInvalidArgument, "this layer takes no adapters: its max_adapters is 0");
  forwards_.refuse_reentry();
  if (peers != nullptr && peers->open_calls > 0) {
    fail(ErrorCode::kInvalidArgument, "adapters cannot change between a call's dispatch and its combine");
  }
  if (id) check_range("adapter id", *id, 0, capacity() - 1);
  if (runtime_.is_capturing(stream)) {
    fail(ErrorCode::kInvalidArgument, "adapters cannot change during a CUDA graph's capture; do it between replays");
  }
}

int AdapterPool::Impl::lowest_free_slot() const {
  const auto slot = std::ranges::find(slots_, false, &Slot::occupied);
  if (slot == slots_.end()) {
    fail(ErrorCode::kInvalidArgument, "all {} adapter slots are full: unload one, or raise max_adapters", capacity());
  }
  return static_cast<int>(slot - slots_.begin());
}

int AdapterPool::Impl::store(std::optional<int> id, const Adapter& adapter, Stream stream, std::string_view sample) {
  check_change(id, stream);
  rules_.check(adapter);
  check_finite_as(rules_.dtype, adapter, stream);

  const std::lock_guard change(change_mutex_);
  const int slot = id ? *id : lowest_free_slot();
  Tensor buffer = slots_[slot].buffer;
  const PackedAdapter measured(adapter, rules_);
  const auto is_local = [&](const Transfer& transfer) { return transfer.from.device == rules_.device; };
  // A copy between devices needs memory and may fail half-way, so it never overwrites the old adapter.
  const bool local = std::ranges::all_of(measured.transfers(), is_local);
  const bool reuse = local && buffer.bytes() == measured.bytes();
  if (!reuse) {
    const auto bytes = static_cast<std::int64_t>(measured.bytes());
    buffer = bytes == 0 ? Tensor() : Tensor(DType::kU8, rules_.device, {bytes});
  }
  const PackedAdapter packed(adapter, rules_, buffer.view().data);
  if (!reuse) {
    for (const Transfer& transfer : packed.transfers()) copy(transfer.to, transfer.from, stream);
  }
  commit(slot, {true, std::move(buffer)}, packed.entries(), reuse ? packed.transfers() : std::span<const Transfer>(),
         stream, sample);
  return slot;
}

void AdapterPool::Impl::attach(int id, const Adapter& adapter, Stream stream) {
  check_change(id, stream);
  rules_.check(adapter);
  const SlotEntries entries = entries_in_place(adapter, rules_);
  const std::lock_guard change(change_mutex_);
  commit(id, {.occupied = true}, entries, {}, stream);
}

void AdapterPool::Impl::unload(int id, Stream stream) {
  check_change(id, stream);
  const std::lock_guard change(change_mutex_);
  if (!slots_[id].occupied) fail(ErrorCode::kInvalidArgument, "adapter id: no adapter is loaded with id {}", id);
  commit(id, {}, {}, {}, stream);
}

void AdapterPool::Impl::commit(int id, Slot slot, const SlotEntries& entries, std::span<const Transfer> transfers,
                               Stream stream, std::string_view sample) {
  if (peers != nullptr) peers->agree(describe_change(id, slot.occupied, entries, sample), stream);
  const std::int32_t occupied = slot.occupied ? 1 : 0;
  std::array<Patch, 1 + kTargets + kRoutedTargets> patches;
  std::array<Halves<Factors>, kRoutedTargets> halves;
  std::size_t count = 0;
  patches[count++] = {occupied_ + id, &occupied, sizeof(occupied)};
  for (int target = 0; target < kTargets; ++target) {
    if (table_of_[target] == nullptr) continue;
    if (rules_.shards(target)) {
      halves[target] = half_maker_.halves_of(static_cast<Target>(target), entries[target]);
      patches[count++] = {halves_of_[target].shrink + id, &halves[target].shrink, sizeof(Factors)};
      patches[count++] = {halves_of_[target].expand + id, &halves[target].expand, sizeof(Factors)};
    } else {
      patches[count++] = {table_of_[target] + id, &entries[target], sizeof(Factors)};
    }
  }
  {
    const std::lock_guard between_forwards(forwards_);
    if (!transfers.empty()) runtime_.copy(transfers, stream);
    runtime_.patch(std::span(patches).first(count), stream);
  }
  slot.rank = std::ranges::max(std::span(entries).first(kRoutedTargets), {}, &Factors::rank).rank;
  // The old buffer leaves with `slot`, after both locks: releasing it may wait for the device.
  const std::lock_guard lock(slots_mutex_);
  std::swap(slots_[id], slot);
  int ranks = 0;
  int adapters = 0;
  for (const Slot& each : slots_) ranks += each.rank, adapters += each.occupied ? 1 : 0;
  mean_rank_ = ranks / std::max(adapters, 1);
}

std::vector<int> AdapterPool::Impl::ids() const {
  const std::lock_guard lock(slots_mutex_);
  std::vector<int> ids;
  for (int id = 0; id < capacity(); ++id) {
    if (slots_[id].occupied) ids.push_back(id);
  }
  return ids;
}

std::size_t AdapterPool::Impl::bytes() const {
  const std::lock_guard lock(slots_mutex_);
  std::size_t sum = 0;
  for (const Slot& slot : slots_) sum += slot.buffer.bytes();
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
  impl_->rules().check(adapter);
  return PackedAdapter(adapter, impl_->rules()).bytes();
}

}  // namespace moiety
