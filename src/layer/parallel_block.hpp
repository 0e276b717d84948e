// A `Block` that holds a rank's part of a layer, joined to the other ranks by a dispatcher.
#pragma once

#include <memory>

#include "layer/block.hpp"
#include "parallel/placement.hpp"

namespace moiety {

/// Fills in which part of the layer this rank holds.
LayerOptions with_part_of_rank(LayerOptions options, const Peers& peers, const Placement& placement);

class ParallelBlock {
 public:
  /// It ends with the ranks' agreement that they have made the same layer.
  ParallelBlock(Block& block, std::shared_ptr<const Peers> peers, const Placement& placement,
                const LayerOptions& options);

  std::size_t workspace_bytes(std::int64_t tokens) const;
  std::size_t bytes() const { return replica_starts_.bytes() + owners_.bytes() + expert_map_.bytes(); }
  const Peers& peers() const { return *peers_; }

 private:
  friend class PendingCall::Impl;

  struct Scratch {
    Block::Scratch block;
    std::int32_t* ids = nullptr;
    std::int32_t* slots = nullptr;
  };

  Scratch take_scratch(const Allocate& allocate, std::int64_t tokens) const;
  /// Its bytes are all but the stages' workspace, which under a cap depends on them.
  DispatchNeeds needs(std::int64_t tokens) const;
  std::size_t stage_bytes(std::int64_t tokens, const DispatchNeeds& needs) const;
  bool communicates() const {
    return problem_.options.reduction != Reduction::kNone || problem_.options.fully_sharded_adapters;
  }
  /// Whether each call first checks that the ranks pass as many tokens. On a GPU that would wait for the host.
  bool confers() const { return same_tokens_ && communicates() && block_.context.on_host(); }
  Claim describe(const LayerOptions& options, const Placement& placement) const;
  void check(const LayerBatch& batch, bool captured) const;
  void check_scatter(const LayerBatch& batch) const;
  /// What a dispatcher delivers may come from a user's code, or name an adapter that only the sender has.
  void check_delivered(const Batch& batch) const;

  const Block& block_;
  const std::shared_ptr<const Peers> peers_;
  const bool same_tokens_;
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
