// A layer over several ranks, and how to write a dispatcher for it.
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
#include "moiety/communicator.hpp"
#include "moiety/config.hpp"

namespace moiety {

/// How tokens travel to their experts. Results always return in the layer's dtype.
enum class Payload {
  kPlain,  ///< the layer's dtype
  kFp8,    ///< E4M3, with a scale for each 128 values
  kNvfp4,  ///< E2M1, with an E4M3 scale for each 16 values and a float for each token
};

/// What "standard" does with the ranks' partial sums.
enum class Reduction { kAllReduce, kReduceScatter, kNone };

/// What runs while tokens travel.
enum class Overlap {
  kNone,
  kSingleBatch,  ///< the shared expert
  kTwoBatch,     ///< also the experts of the batch's other half
};

inline constexpr int kDefaultCapacity = 128;

/// With either group, making a layer, calling it and changing its adapters are collective. Where ranks are numbered,
/// it is as expert rank * tensor ranks + tensor rank.
struct ParallelOptions {
  std::shared_ptr<Communicator> expert_group;  ///< its ranks hold different experts
  std::shared_ptr<Communicator> tensor_group;  ///< its ranks hold slices of the same experts
  /// With "standard" every rank passes the same tokens; with "all_gather", "all_to_all", "low_latency" and "auto", its
  /// own. Or a registered name.
  std::string dispatcher = "standard";
  /// The experts of each rank of `expert_group`. Several may hold the same one. By default, nearly equal runs.
  std::vector<std::vector<int>> placement;
  /// The most tokens that a rank may pass. Messages then have fixed sizes, and no call waits for the host. With 0,
  /// "low_latency" and "auto" take kDefaultCapacity. Above it, "auto" changes to "all_to_all".
  int capacity = 0;
  /// The most of those that may go to any one rank, where that is fewer; 0 for all. Messages have room for so many.
  int peer_capacity = 0;
  Payload payload = Payload::kPlain;
  Reduction reduction = Reduction::kAllReduce;
  Overlap overlap = Overlap::kSingleBatch;
  bool fully_sharded_adapters = false;  ///< over `tensor_group`; see Options::adapter_group

  bool any() const { return expert_group != nullptr || tensor_group != nullptr; }
};

/// For a rank that cannot get as far as making its layer, or changing an adapter, while the others do. They then throw,
/// with `reason`, without waiting for their time-out.
void report_failure(const ParallelOptions& options, const std::string& reason, Stream stream = {}) noexcept;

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
};

/// One batch on its way. Each function is called once, in this order; those of other batches may come between.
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
