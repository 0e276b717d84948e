#pragma once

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
  /// Throws for what the kernels of earlier calls have reported so far, and clears it. It does not wait.
  /// A layer over several ranks must not keep the others waiting, so it leaves that to `take_earlier_fault`.
  void throw_faults() const;
  /// The same in words, with any call in which the ranks differed; empty for nothing.
  std::string take_earlier_fault() const;
  std::size_t bytes() const { return pool.table_bytes() + (pool.holdings ? pool.holdings->bytes() : 0); }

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
