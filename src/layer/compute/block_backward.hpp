#pragma once

#include <optional>

#include "layer/compute/backward_pass.hpp"
#include "layer/compute/moe_block.hpp"

namespace moiety {

/// The backward pass of a `MoeBlock`, and the forward that saves for it. Its calls are those of `Layer`.
///
/// The experts go first, since the router needs the gradients of its weights. The router and the shared expert's gate
/// then add their terms to the input's gradient.
class BlockBackward {
 public:
  explicit BlockBackward(const MoeBlock& block);

  std::size_t saved_bytes(std::int64_t tokens) const;
  std::size_t workspace_bytes(std::int64_t tokens) const;
  Saved forward(const LayerBatch& batch, Workspace saved_memory, Workspace workspace, Stream stream) const;
  void logits(const Saved& saved, const TensorView& logits, Stream stream) const;
  void backward(const Saved& saved, const LayerBatch& batch, const LayerGradients& gradients, Workspace workspace,
                Stream stream) const;

 private:
  /// Gradients that one step hands to the next, in f32.
  struct Scratch {
    TensorView routing_weights;  // [T, k]
    TensorView products;         // [T, E], of the router
    TensorView shared_gate;      // [T]: first of the shared expert's weight, and then of its logit
    ExpertChain::LatentGradients latent;
  };

  auto pass() const;
  Scratch take_scratch(Arena& arena, std::int64_t tokens) const;
  MoeBlock::Kept kept_in(const Saved& saved, Workspace workspace) const;
  void check(const LayerBatch& batch, const LayerGradients& gradients) const;
  void run_chunk(const Batch& batch, const MoeBlock::Kept& kept, std::uint64_t form, const LayerGradients& gradients,
                 BackwardContext context) const;

  const MoeBlock& block_;
  DenseBackward router_;
  std::optional<DenseBackward> shared_gate_;
};

}  // namespace moiety
