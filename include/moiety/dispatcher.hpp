// For writing a dispatcher: what moves tokens to the ranks that hold their experts, and the results back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "moiety/batch.hpp"
#include "moiety/config.hpp"
#include "moiety/parallel.hpp"

namespace moiety {

/// What is fixed when a layer is made. It outlives the dispatcher. An expert's id is the router's, but further copies
/// of replicated experts have ids from E up.
struct DispatchProblem {
  std::shared_ptr<Communicator> group;
  ParallelOptions options;  ///< with two-batch overlap, `capacity` is a half's
  ExpertsConfig config;
  std::int64_t hidden = 0;
  DType dtype = DType::kBF16;
  TensorView owners;      ///< i32: the rank of `group` that holds each id
  TensorView expert_map;  ///< i32: this rank's local expert for each id, or -1
  int local_experts = 0;
  int threads = 1;
  std::uint32_t fingerprint = 0;    ///< the same on every rank, and another for another layer
  std::uint32_t* faults = nullptr;  ///< on the device, for `Fault` bits
};

/// Memory on the layer's device, aligned to 256 bytes, that lasts until the call ends.
using Allocate = std::function<void*(std::size_t bytes)>;

/// This rank's part of one call, already validated. It may have no tokens.
struct DispatchCall {
  const DispatchProblem& problem;
  /// Fill its `output`. Adapters are given by token, as i32 ids that are the same on every rank.
  Batch batch;
  /// Optional, and only for a dispatcher that `adds_addend`: add it to the output. It is ready at `finish`.
  TensorView addend;
  std::span<const std::int64_t> token_counts;  ///< LayerBatch's
  Stream stream;
  Allocate allocate;
  /// Runs this rank's experts on rows with ids, of which it skips those that are elsewhere, or on masked slabs.
  std::function<void(const Batch&)> run_experts;
  bool over_capacity = false;  ///< for "auto": some rank has more tokens than the capacity
};

/// One batch on its way. The layer makes sure that all ranks are at the same step. Each function is called once, in
/// this order; those of other batches may come between.
class Trip {
 public:
  virtual ~Trip() = default;
  /// Waits for the tokens, and gives what `run_experts` is then called with, `output` included.
  virtual Batch receive() = 0;
  /// Starts to return that output.
  virtual void send_back() = 0;
  /// Waits for the results, and fills the call's output.
  virtual void finish() = 0;
};

/// What a call is known to need beforehand. What it needs beyond that is allocated, and so cannot be captured.
struct DispatchNeeds {
  std::size_t workspace_bytes = 0;  ///< for `allocate`
  std::int64_t rows = 0;            ///< for the experts
  bool slabs = false;
};

/// A dispatcher made ready for one problem.
class Dispatcher {
 public:
  static constexpr std::int64_t kAnyTokens = std::numeric_limits<std::int64_t>::max();

  virtual ~Dispatcher() = default;
  /// Starts to send the tokens. `call` is valid until it returns, and a copy of it as long as the trip.
  virtual std::unique_ptr<Trip> dispatch(const DispatchCall& call) const = 0;
  /// Must not fall as `tokens` grows.
  virtual DispatchNeeds needs(std::int64_t /*tokens*/) const { return {}; }
  /// The most tokens that a rank may pass, in a CUDA graph's capture or outside one.
  virtual std::int64_t most_tokens(bool captured) const { return captured ? 0 : kAnyTokens; }
  virtual bool adds_addend() const { return false; }
};

using PrepareDispatcher = std::function<std::unique_ptr<Dispatcher>(const DispatchProblem&)>;

/// Lets `ParallelOptions::dispatcher` name it. It spans the expert group; the layer sees to the tensor group and the
/// shared expert. With `same_tokens`, every rank passes the same tokens, and `receive` must give the call's batch with
/// at most another output.
void register_dispatcher(const std::string& name, PrepareDispatcher prepare, bool same_tokens = false);
/// Layers with this dispatcher and this back end call `run` in place of dispatch, experts and combine.
void register_fused_dispatch(const std::string& dispatcher, const std::string& backend,
                             std::function<void(const DispatchCall&)> run);
std::vector<std::string> dispatcher_names();

}  // namespace moiety
