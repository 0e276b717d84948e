#pragma once

#include <cstdint>

#include "layer/pool.hpp"
#include "moiety/experts.hpp"

namespace moiety {

/// What `Options::threads` of 0 stands for.
int usable_threads();

/// What the stages of one layer share.
class Context {
 public:
  /// Both are already checked.
  Context(const LayerWeights& weights, const Options& options);

  Device device() const { return pool.rules().device; }
  /// Whether the host can read a call's ids. Where it cannot, kernels report bad ones through `faults`.
  bool on_host() const { return device().kind == DeviceKind::kCpu; }
  std::uint32_t* faults() const { return static_cast<std::uint32_t*>(fault_word_.view().data); }
  std::uint32_t take_faults(Stream stream);
  std::size_t bytes() const { return pool.table_bytes() + fault_word_.bytes(); }

  const int threads;
  const int max_sms;
  const std::size_t max_workspace_bytes;
  /// On a GPU it keeps another thread's swap from falling between the launches of one forward.
  mutable SwapLock forwards;
  AdapterPool::Impl pool;
  AdapterPool adapters{pool};
  /// Null unless the adapters are fully sharded.
  const std::shared_ptr<Communicator> adapter_group;

 private:
  Tensor fault_word_;
};

}  // namespace moiety
