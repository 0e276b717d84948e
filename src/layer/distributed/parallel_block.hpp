// A `MoeBlock` that holds a rank's part of a layer, joined to the other ranks by a dispatcher.
#pragma once

#include <memory>

#include "layer/compute/moe_block.hpp"
#include "parallel/dispatch/placement.hpp"

namespace moiety {

/// Fills in which part of the layer this rank holds.
LayerOptions with_part_of_rank(LayerOptions options, const Peers& peers, const Placement& placement);

class ParallelBlock {
 public:
  /// It ends with the ranks' agreement that they have made the same layer. `source` is lines of a claim, on where the
  /// weights are from.
  ParallelBlock(MoeBlock& block, const std::shared_ptr<Peers>& peers, const Placement& placement,
                const LayerOptions& options, const std::string& source);

  std::size_t workspace_bytes(std::int64_t tokens) const;
  std::size_t bytes() const { return replica_starts_.bytes() + owners_.bytes() + expert_map_.bytes(); }

 private:
  friend class PendingCall::Impl;

  struct Scratch {
    MoeBlock::Scratch block;
    std::int32_t* ids = nullptr;
    std::int32_t* adapter_ids = nullptr;
    std::int32_t* bad_tokens = nullptr;
  };

  Scratch take_scratch(const Allocate& allocate, std::int64_t tokens) const;
  /// Its bytes are all but the runners' workspace, which under a cap depends on them.
  DispatchNeeds needs(std::int64_t tokens) const;
  std::size_t runner_bytes(std::int64_t tokens, const DispatchNeeds& needs) const;
  /// Whether nothing is transferred while the experts run, or before, so that a header may travel meanwhile.
  bool experts_transfer_nothing() const { return is_builtin_ && !problem_.options.fully_sharded_adapters; }
  bool combine_transfers() const {
    return !is_builtin_ || (problem_.options.expert_group != nullptr && problem_.options.tensor_group != nullptr);
  }
  /// Whether a call that is not captured waits for its stream whatever it is given.
  bool waits_for_host() const {
    return peers_->synchronous() || dispatcher_->most_tokens(true) != dispatcher_->most_tokens(false);
  }
  /// Checks what only some ranks must have in common, and returns a name for the layer.
  Fingerprint meet() const;
  Claim describe(const LayerOptions& options, const Placement& placement) const;
  void check(const LayerBatch& batch, bool captured) const;
  void check_scatter(const LayerBatch& batch) const;
  /// What a dispatcher delivers may come from a user's code, or name an adapter that only the sender has.
  void check_delivered(const Batch& batch) const;

  const MoeBlock& block_;
  const std::shared_ptr<const Peers> peers_;
  const bool same_tokens_;
  const bool is_builtin_;
  const int halves_;  // 2 with two-batch overlap
  const int capacity_;
  const bool assigns_;  // ids and adapters need translating
  const Tensor replica_starts_;
  const Tensor owners_;
  const Tensor expert_map_;
  DispatchProblem problem_;
  std::unique_ptr<Dispatcher> dispatcher_;
};

}  // namespace moiety
