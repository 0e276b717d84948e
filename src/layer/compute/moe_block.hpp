#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "layer/checks/call_checks.hpp"
#include "layer/compute/adapted_runner.hpp"
#include "moiety/layer.hpp"

namespace moiety {

/// What a `Layer` computes: the router, then the experts. A latent layer's experts are a chain of runners: into the
/// latent size, the routed experts, out of it, and the shared expert, which adds that result to its own.
class MoeBlock {
 public:
  /// The arguments are already checked.
  MoeBlock(const LayerConfig& config, const LayerWeights& weights, const LayerOptions& options);

  std::size_t workspace_bytes(std::int64_t tokens) const;
  void check_forward(const LayerBatch& batch) const;
  /// The batch is already checked.
  void forward(const LayerBatch& batch, Workspace workspace, Stream stream) const;
  void route(const LayerBatch& batch, Workspace workspace, Stream stream) const;
  /// Makes the transfers into the weights, if any, and then refreshes the back end's copies, all between forwards.
  /// If it `counts`, the ranks' next call checks that all have had as many.
  void update_weights(std::span<const Transfer> transfers, Stream stream, bool counts);
  /// Frees the quantised tensors in `storage` that the runners have repacked.
  void release_repacked(std::vector<Tensor>& storage);

  const std::string& backend() const { return experts_.choice().name; }
  std::size_t copied_bytes() const;
  std::size_t bytes() const { return state.bytes() + expert_map_.bytes() + copied_bytes(); }

  const LayerConfig config;
  LayerWeights weights;
  LayerState state;

 private:
  friend class ParallelBlock;
  friend class PendingCall::Impl;

  /// How far a call goes.
  enum class Reach { kRouter, kExperts };

  struct Scratch {
    Routing routing;
    TensorView shared_weights;
    TensorView latent;   // [T, D]: the routed experts' input, then their output
    TensorView carried;  // [T, H]: of the routed experts and a separate shared one, the result that the other adds
    Workspace router;
    Workspace runner;
    ExpandedIds expanded;  // where a batch is routed in chunks
    std::size_t bytes = 0;
  };

  std::int64_t hidden() const { return weights.router.weight.shape[1]; }
  /// All but `runner`.
  Scratch take_scratch(Arena& arena, std::int64_t tokens) const;
  Scratch lay_out(void* memory, std::int64_t tokens, bool in_chunks, Reach reach) const;
  /// All of them, unless `take_scratch` would take over half of `max_workspace_bytes`.
  std::int64_t tokens_routed_at_once(std::int64_t tokens) const;
  /// Calls run(chunk of the batch, its scratch) for each so many tokens, between swaps.
  template <class Run>
  void for_each_chunk(const LayerBatch& batch, Workspace workspace, Stream stream, Reach reach, Run run) const;
  void check_routing(const LayerBatch& batch, const CallChecks& checks) const;
  void check_ids(const LayerBatch& batch) const;
  /// Records the routing too, and fills `shared_weights` if that is given.
  Routing find_routing(const LayerBatch& batch, const Scratch& scratch, const TensorView& shared_weights,
                       Stream stream) const;
  Batch routed_batch(const LayerBatch& batch, const Scratch& scratch, Stream stream) const;
  /// All that follows the router. The batch may be shorter than `scratch`.
  void run_experts(const Batch& batch, const Scratch& scratch, Stream stream) const;
  void run_latent_chain(const Batch& batch, const Scratch& scratch, Stream stream) const;

  Tensor expert_map_;
  AdaptedRunner experts_;
  std::optional<AdaptedRunner> latent_in_;
  std::optional<AdaptedRunner> latent_out_;
  std::optional<AdaptedRunner>
      shared_;  // of a latent layer, or where tokens leave the rank; otherwise `experts_` runs it
  std::vector<AdaptedRunner*> runners_;
  std::unique_ptr<Router> router_;
};

}  // namespace moiety
