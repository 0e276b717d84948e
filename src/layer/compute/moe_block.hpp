#pragma once

#include <memory>
#include <vector>

#include "layer/checks/call_checks.hpp"
#include "layer/compute/expert_chain.hpp"
#include "moiety/layer.hpp"

namespace moiety {

/// What a `Layer` computes in one process: the router, and then the chain of experts.
class MoeBlock {
 public:
  struct Scratch {
    Routing routing;
    TensorView shared_weights;
    Workspace router;
    ExpertChain::Scratch chain;
    ExpandedIds expanded;  // where a batch is routed in chunks
    std::size_t bytes = 0;
  };

  /// What a forward keeps for a backward. All but `chain` are contiguous, and in f32 or i32.
  struct Kept {
    Routing routing;      // these two are not written for a replay
    TensorView products;  // [T, E]: the router's logits before the cap and the bias
    TensorView shared_weights;
    ExpertChain::Kept chain;

    bool defined() const { return products.defined(); }
    Kept of(Chunk chunk) const {
      return {{chunk.of(routing.ids), chunk.of(routing.weights)},
              chunk.of(products),
              chunk.of(shared_weights),
              chain.of(chunk)};
    }
  };

  /// The arguments are already checked.
  MoeBlock(const LayerConfig& config, const LayerWeights& weights, const LayerOptions& options);

  std::size_t workspace_bytes(std::int64_t tokens) const;
  void check_forward(const LayerBatch& batch) const;
  /// The batch is already checked.
  void forward(const LayerBatch& batch, Workspace workspace, Stream stream, const Kept& kept = {}) const;
  Kept take_kept(Arena& arena, std::int64_t tokens) const;
  void route(const LayerBatch& batch, Workspace workspace, Stream stream) const;

  // The parts of `forward`, for a call that moves the tokens between the router and the experts.

  /// All of `check_forward` but the output and `token_counts`.
  void check_routing(const LayerBatch& batch, const CallChecks& checks) const;
  /// All but `chain.runner` and `expanded`.
  Scratch take_scratch(Arena& arena, std::int64_t tokens) const;
  /// Checks the ids if the host can read them, routes, and returns the batch for `chain`. It may be empty.
  Batch routed_batch(const LayerBatch& batch, const Scratch& scratch, Stream stream, const Kept& kept = {}) const;
  void check_ids(const LayerBatch& batch) const;

  /// Those that the router chooses among, local or not.
  std::int64_t experts() const { return weights.router.weight.shape[0]; }
  std::int64_t hidden() const { return weights.router.weight.shape[1]; }
  const TensorView& expert_map() const { return expert_map_; }
  std::size_t bytes() const { return state.bytes() + expert_map_.bytes() + chain.copied_bytes(); }

  const LayerConfig config;
  LayerWeights weights;
  LayerState state;
  ExpertChain chain;

 private:
  /// How far a call goes.
  enum class Reach { kRouter, kExperts };

  Routing take_routing(Arena& arena, std::int64_t tokens) const;
  /// Nothing for a layer without a shared gate.
  TensorView take_shared_weights(Arena& arena, std::int64_t tokens) const;
  Scratch lay_out(void* memory, std::int64_t tokens, bool in_chunks, Reach reach) const;
  /// All of them, unless `take_scratch` would take over half of `max_workspace_bytes`.
  std::int64_t tokens_routed_at_once(std::int64_t tokens) const;
  /// Calls run(chunk, it as a batch, its scratch) for each so many tokens of the batch. No adapter changes between the
  /// chunks.
  template <class Run>
  void for_each_chunk(const LayerBatch& batch, Workspace workspace, Stream stream, Reach reach, Run run) const;
  /// Records the routing too, and fills `shared_weights` if that is given.
  Routing find_routing(const LayerBatch& batch, const Scratch& scratch, const TensorView& shared_weights, Stream stream,
                       const Kept& kept = {}) const;

  Tensor expert_map_;
  std::unique_ptr<Router> router_;
};

}  // namespace moiety
