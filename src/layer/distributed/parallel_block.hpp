#pragma once

#include <memory>

#include "layer/compute/moe_block.hpp"
#include "parallel/dispatch/placement.hpp"

namespace moiety {

/// Fills in which part of the layer this rank holds.
LayerOptions with_part_of_rank(LayerOptions options, const Peers& peers, const Placement& placement);

/// A `MoeBlock` that holds one rank's part of a layer, joined to the other ranks by a dispatcher. This is what stays
/// the same from call to call; `PendingCall::Impl` runs a call.
class ParallelBlock {
 public:
  struct Scratch {
    MoeBlock::Scratch block;
    // The results of `assign`.
    std::int32_t* ids = nullptr;
    std::int32_t* adapter_ids = nullptr;
    std::int32_t* bad_tokens = nullptr;
  };

  /// It is collective, and throws on every rank unless all have made the same layer. `source` says where the weights
  /// are from, as further lines of the `Claim` that the ranks compare.
  ParallelBlock(MoeBlock& block, const std::shared_ptr<Peers>& peers, const Placement& placement,
                const LayerOptions& options, const std::string& source);

  const DispatchProblem& problem() const { return problem_; }
  const Dispatcher& dispatcher() const { return *dispatcher_; }
  std::size_t bytes() const { return replica_starts_.bytes() + owners_.bytes() + expert_map_.bytes(); }

  std::size_t workspace_bytes(std::int64_t tokens) const;
  /// All but `block.chain.runner`.
  Scratch take_scratch(const Allocate& allocate, std::int64_t tokens) const;
  /// Its bytes leave out the runners' workspace, which gets what they leave of `max_workspace_bytes`.
  DispatchNeeds needs(std::int64_t tokens) const;
  std::size_t runner_bytes(std::int64_t tokens, const DispatchNeeds& needs) const;

  void check(const LayerBatch& batch, bool captured) const;
  /// What a dispatcher delivers may come from a user's code, or name an adapter that only the sender has.
  void check_delivered(const Batch& batch) const;
  /// Rewrites a routed batch as dispatchers take it: with the ids of the experts' replicas, and an i32 adapter id for
  /// each token. It is needed only if the block `assigns`.
  void assign(Batch& batch, const Scratch& scratch, Stream stream) const;

  /// Whether no transfer starts before the experts have finished. A header may then travel while they run.
  bool experts_transfer_nothing() const { return is_builtin_ && !problem_.options.fully_sharded_adapters; }
  /// Whether `Trip::finish` may start a transfer, and not only wait for one.
  bool combine_transfers() const {
    return !is_builtin_ || (problem_.options.expert_group != nullptr && problem_.options.tensor_group != nullptr);
  }
  /// Whether every call outside a capture makes the host wait for its stream.
  bool waits_for_host() const {
    return peers->synchronous() || dispatcher_->most_tokens(true) != dispatcher_->most_tokens(false);
  }

  const MoeBlock& block;
  const std::shared_ptr<const Peers> peers;
  const bool same_tokens;  // every rank passes the same tokens, so none travel
  const int halves;        // 2 with two-batch overlap
  const int capacity;      // of the whole batch
  const bool assigns;

 private:
  /// Compares what only the ranks of one expert group have in common. Returns a random id for the layer, which is the
  /// same on every rank.
  Fingerprint compare_expert_groups() const;
  Claim describe(LayerOptions options, const Placement& placement) const;
  void check_scatter(const LayerBatch& batch) const;

  const bool is_builtin_;
  const Tensor replica_starts_;
  const Tensor owners_;
  const Tensor expert_map_;
  DispatchProblem problem_;
  std::unique_ptr<Dispatcher> dispatcher_;
};

}  // namespace moiety
