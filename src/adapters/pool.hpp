#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "adapters/factor_layout.hpp"
#include "adapters/holdings.hpp"
#include "adapters/ids.hpp"
#include "adapters/origin.hpp"
#include "adapters/swap_lock.hpp"
#include "core/refresh.hpp"
#include "moiety/detail/pool.hpp"

namespace moiety {

/// What a slot holds, or is about to.
struct detail::StagedAdapter {
  const AdapterPool::Impl* pool = nullptr;  // null for an empty slot
  SlotEntries entries;
  Tensor buffer;           // empty for an attached adapter
  Tensor followed;         // a FollowedFactors, for a followed adapter
  bool unchecked = false;  // its values come from the caller's memory, where they may turn to NaN at any time
  /// For a replacement that reuses the old adapter's `buffer`: the copies that the commit must still make into it.
  std::span<const Transfer> transfers;
  std::shared_ptr<const PackedAdapter> layout;  // which holds them, unless the caller does
  std::uint64_t since = 0;                      // the change of the pool that installed it
  Claim claim;                                  // for the processes of a distributed layer to compare
};

/// The slots' buffers, and the tables on the device through which kernels find them.
///
/// A change has two steps. Staging does all that may fail, and changes nothing. Committing writes the tables, between
/// forwards.
class AdapterPool::Impl {
 public:
  using Staged = detail::StagedAdapter;

  /// Every forward holds `forwards` shared, and the pool holds it alone while it changes what they read.
  Impl(const AdapterRules& rules, int capacity, int threads, SwapLock& forwards);

  /// Under `id`, or else a fresh one.
  int store(std::optional<int> id, const Adapter& adapter, Stream stream);
  int follow(std::optional<int> id, const Adapter& adapter, Stream stream);
  void attach(int id, const Adapter& adapter, Stream stream);
  void unload(int id, Stream stream);
  detail::AdapterCopy copy_to_host(int id, Stream stream);

  /// A copy of the adapter, for `commit` to install.
  Staged stage(const Adapter& adapter, Stream stream) const;
  Staged stage_over(int id, const Adapter& adapter, Stream stream);
  /// See detail::commit_adapters. Each staged adapter is left with what its slot held before.
  static int commit(std::span<const detail::Commit> commits, std::optional<int> id);

  int capacity() const { return static_cast<int>(slots_.size()); }
  std::vector<int> ids() const;
  bool holds(std::int64_t id) const { return slot_of(id).has_value(); }
  std::optional<int> slot_of(std::int64_t id) const;
  /// The caller holds the `SwapLock`.
  const SlotEntries& entries(int slot) const { return slots_[slot].entries; }
  /// A moment in the pool's life.
  struct Mark {
    std::uint64_t changes = 0;
    std::int64_t adapters = 0;
  };
  Mark mark() const;
  /// Whether no adapter of that moment has been replaced or unloaded since.
  bool still_holds(Mark then) const;
  /// The position of the first of `ids`, which lie in host memory, that is neither loaded nor -1.
  std::optional<std::int64_t> find_unloaded(const Strided& ids) const;
  std::size_t bytes() const;
  int mean_rank() const { return mean_rank_; }
  std::size_t table_bytes() const { return tables_.bytes() + half_maker_.bytes(); }
  const AdapterRules& rules() const { return rules_; }
  SwapLock& forwards() const { return forwards_; }
  /// Reads the shapes, types, scales and origin only.
  void check(const Adapter& adapter) const;

  /// Null where the layer has no such matrix, or no slots.
  const Factors* table(Target target) const { return table_of_[static_cast<int>(target)]; }
  /// For a target that is fully sharded. Its `table` then has no adapters.
  Halves<const Factors*> halves(Target target) const {
    const auto [shrink, expand] = halves_of_[static_cast<int>(target)];
    return {shrink, expand};
  }
  const FollowedFactors* const* followed() const { return followed_; }
  SlotDirectory directory() const { return {directory_, id_of_slot_, capacity(), ids_.directory_size() - 1}; }
  /// For a Batch or a LayerBatch.
  SlotLookup lookup(const auto& batch) const { return {batch.adapters, batch.input.shape[0], directory()}; }

  /// Runs a change of the pool, or a step towards one. Where changes are collective and `step` throws, this tells the
  /// other processes, so that theirs throw too and do not wait for this one.
  template <class Work>
  auto together(Stream stream, Work step) const {
    if (holdings == nullptr || !holdings->changes_are_collective()) return between_calls(step);
    forwards_.refuse_reentry();
    return holdings->peers().together(stream, step);
  }
  /// Runs a change that involves no other process. The header of the next call reveals it if they have not made the
  /// same.
  template <class Work>
  auto between_calls(Work step) const {
    if (holdings == nullptr) return step();
    forwards_.refuse_reentry();
    const Peers::Turn turn(holdings->peers());
    refuse_open_calls();
    return step();
  }

  /// Null unless the layer spans several processes.
  std::unique_ptr<Holdings> holdings;
  /// Which layer and part this pool belongs to, so that it can refuse an adapter that was read for another. It may be
  /// null.
  std::shared_ptr<const AdapterOrigin> origin;
  /// For refreshing followed adapters on the CPU.
  const int threads;

 private:
  std::size_t lay_out_tables(void* memory);
  void check_change(Stream stream) const;
  void refuse_open_calls() const;
  Claim describe(const Adapter& adapter, bool in_place, Stream stream) const;
  /// Into a new buffer.
  Staged pack(const Adapter& adapter, Stream stream) const;
  bool fits_over(const PackedAdapter& adapter, const Tensor& buffer) const;
  /// The caller holds `change_mutex_`.
  const Staged& held_as(int id) const;
  int commit_one(Staged& adapter, std::optional<int> id, Stream stream);
  /// The caller holds each pool's `change_mutex_`.
  static int commit_locked(std::span<const detail::Commit> commits, std::optional<int> id);
  void write_tables(int id, int slot, const Staged& adapter, Stream stream);
  void install(int id, int slot, bool is_fresh, Staged& adapter);

  const AdapterRules rules_;
  const Runtime& runtime_;
  SwapLock& forwards_;
  const HalfMaker half_maker_;
  Tensor tables_;
  SlotDirectory::Entry* directory_ = nullptr;
  std::int32_t* id_of_slot_ = nullptr;
  std::array<Factors*, kTargets> table_of_{};
  std::array<Halves<Factors*>, kRoutedTargets> halves_of_{};
  const FollowedFactors** followed_ = nullptr;

  RenewedInChild<std::mutex> change_mutex_;  // one change at a time
  // Guards `ids_`, `slots_` and `now_` against readers. It is separate so that a hook may ask what is loaded while a
  // change, which holds `change_mutex_`, waits for that hook's forward to end.
  mutable BriefMutex slots_mutex_;
  AdapterIds ids_;
  std::vector<Staged> slots_;
  Mark now_;
  std::atomic<int> mean_rank_ = 0;
};

}  // namespace moiety
