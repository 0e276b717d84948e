#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "adapters/pool.hpp"
#include "moiety/experts.hpp"

namespace moiety {

/// What the runners of one layer share.
class LayerState {
 public:
  /// The options are already checked.
  LayerState(const AdapterRules& rules, const Options& options);
  ~LayerState();

  Device device() const { return pool.rules().device; }
  /// Whether the host can read a call's ids. Where it cannot, kernels report bad ones through `faults`.
  bool on_host() const { return device().kind == DeviceKind::kCpu; }
  FaultFlags* faults() const { return faults_.get(); }
  std::uint32_t take_faults(Stream stream);
  /// Throws if the kernels of earlier calls have reported a bad id so far, and clears the report. It does not wait. It
  /// does nothing for a layer over several ranks, where throwing before a call would leave the others waiting. Such a
  /// layer calls `take_earlier_fault`, makes the call, and throws afterwards.
  void throw_faults() const;
  /// Takes the same report as a message, or that of an earlier call in which the ranks differed. It is empty if there
  /// is none.
  std::string take_earlier_fault() const;
  /// Throws if the weights, or an adapter that was loaded then, have changed since that forward.
  void check_unchanged_since(const detail::ForwardStamp& stamp) const;
  std::size_t bytes() const { return pool.table_bytes() + (pool.holdings ? pool.holdings->bytes() : 0); }

  /// No other layer of this process has had it.
  const std::uint64_t identity;
  mutable std::atomic<std::uint64_t> weight_changes = 0;  // by `update_weights`
  const int threads;
  const int max_sms;
  const std::size_t max_workspace_bytes;
  mutable SwapLock forwards;
  AdapterPool::Impl pool;
  AdapterPool adapters{pool};
  /// Null unless the adapters are fully sharded.
  const std::shared_ptr<Communicator> adapter_group;

 private:
  const std::shared_ptr<FaultFlags> faults_;
};

}  // namespace moiety
