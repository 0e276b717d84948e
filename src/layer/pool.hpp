#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "layer/factor_layout.hpp"
#include "layer/swap_lock.hpp"
#include "parallel/peers.hpp"

namespace moiety {

/// The slots' buffers, and the tables on the device through which kernels find them.
class AdapterPool::Impl {
 public:
  /// `forwards` is held by every forward; the pool locks it to change what they read.
  Impl(const AdapterRules& rules, int capacity, SwapLock& forwards);

  /// Into slot `id`, or else the lowest free one.
  /// `sample` is that of an adapter's file, for the ranks to compare.
  int store(std::optional<int> id, const Adapter& adapter, Stream stream, std::string_view sample = {});
  void attach(int id, const Adapter& adapter, Stream stream);
  void unload(int id, Stream stream);

  int capacity() const { return static_cast<int>(slots_.size()); }
  std::vector<int> ids() const;
  std::size_t bytes() const;
  int mean_rank() const { return mean_rank_; }
  std::size_t table_bytes() const { return tables_.bytes() + half_maker_.bytes(); }
  const AdapterRules& rules() const { return rules_; }

  /// Null where the layer has no such matrix, or no slots.
  const Factors* table(Target target) const { return table_of_[static_cast<int>(target)]; }
  /// For a target that is fully sharded. Its `table` then has no adapters.
  Halves<const Factors*> halves(Target target) const {
    const auto [shrink, expand] = halves_of_[static_cast<int>(target)];
    return {shrink, expand};
  }
  SlotLookup lookup(const AdapterChoice& choice) const { return {choice, occupied_, capacity()}; }

  /// Runs a change, or a step towards one. If it fails, the other ranks' changes do too.
  template <class Step>
  auto together(Stream stream, Step step) const {
    return peers == nullptr ? step() : peers->together(stream, step);
  }

  /// Of a layer over several ranks, which then commit each change all together or not at all.
  const Peers* peers = nullptr;

 private:
  struct Slot {
    bool occupied = false;
    Tensor buffer;  // empty for an attached adapter
    int rank = 0;   // the highest on the routed experts
  };

  std::size_t lay_out_tables(void* memory);
  void check_change(std::optional<int> id, Stream stream) const;
  int lowest_free_slot() const;
  /// Makes the transfers and the slot's new contents visible together, between two forwards.
  void commit(int id, Slot slot, const SlotEntries& entries, std::span<const Transfer> transfers, Stream stream,
              std::string_view sample = {});

  const AdapterRules rules_;
  const Runtime& runtime_;
  SwapLock& forwards_;
  const HalfMaker half_maker_;
  Tensor tables_;
  std::array<Factors*, kTargets> table_of_{};
  std::array<Halves<Factors*>, kRoutedTargets> halves_of_{};
  std::int32_t* occupied_ = nullptr;

  std::mutex change_mutex_;         // one change at a time
  mutable std::mutex slots_mutex_;  // held briefly, so that a hook may ask what is loaded while a change waits
  std::vector<Slot> slots_;
  std::atomic<int> mean_rank_ = 0;
};

}  // namespace moiety
