#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/packed_store.hpp"
#include "layer/compute/backend_registry.hpp"
#include "layer/compute/backward_step.hpp"
#include "layer/compute/chunks.hpp"
#include "layer/compute/layer_state.hpp"

namespace moiety {

/// The views of a quantised projection that a runner may release; none for a plain one.
std::vector<TensorView*> quantized_views(Projection& projection);

/// What a batch's workspace depends on, apart from its length.
struct BatchForm {
  bool slabs = false;
  bool fp8_input = false;
};

/// A back end's runner, joined to the layer's adapters and hooks. It makes up for what the back end lacks: it applies
/// adapters through the hooks, expands slabs, widens an FP8 input, and cuts a batch to fit the workspace.
class AdaptedRunner {
 public:
  /// Routed experts, a shared one, or both, on the back end that `options` asks for.
  AdaptedRunner(const LayerState& state, const ExpertsConfig& config, const ExpertWeights& routed,
                const ExpertWeights& shared, const Options& options, ExpertTargets shared_targets = kSharedTargets);
  AdaptedRunner(const AdaptedRunner&) = delete;
  AdaptedRunner& operator=(const AdaptedRunner&) = delete;

  const Problem& problem() const { return problem_; }
  const BackendChoice& choice() const { return choice_; }
  std::size_t copied_bytes() const { return runner_->copied_bytes(); }

  /// What `run` needs to take a batch in one piece. A routing and an input of floats need only the runner's workspace.
  std::size_t workspace_bytes(std::int64_t tokens, BatchForm form = {}) const;
  /// The same, but at most what `max_workspace_bytes` leaves after `besides` other bytes and the padding for alignment.
  /// Throws if that is too little even for chunks of one token.
  std::size_t capped_workspace_bytes(std::int64_t tokens, BatchForm form = {}, std::size_t besides = 0) const;

  /// The batch is checked and not empty, and the workspace aligned. If that is too small, the batch runs in chunks.
  void run(const Batch& batch, Workspace workspace, Stream stream, const TensorView& addend = {},
           const Preactivations& kept = {}) const;

  std::optional<std::string> why_not_differentiable() const;
  /// These two are for a runner that is differentiable. They do not cut the batch.
  std::size_t backward_bytes(std::int64_t tokens) const { return differentiable_->backward_workspace_bytes(tokens); }
  void backward(const BackwardStep& step, const BackwardContext& context) const {
    run_backward(*differentiable_, state_, tables_, step, context);
  }

  void weights_changed(Stream stream) const;
  /// See Runner::release_quantized_weights. Adds the addresses of the tensors that may now be freed.
  void release_quantized_weights(std::vector<const void*>& released);
  /// Null for a back end that has none.
  PackedStore* packed_store() const { return dynamic_cast<PackedStore*>(runner_.get()); }

 private:
  bool widens(BatchForm form) const;
  std::int64_t input_width() const;
  std::size_t chunk_bytes(std::int64_t tokens, BatchForm form) const;
  void run_in_chunks(const Batch& batch, BatchForm form, Workspace workspace, Stream stream, const TensorView& addend,
                     const Preactivations& kept) const;
  void run_whole(const Batch& batch, BatchForm form, Workspace workspace, Stream stream, const TensorView& addend,
                 const Preactivations& kept) const;

  void hook_adapters_in();
  void add_lora(const HookCall& call, const Factors* factors, const TensorView& input, const TensorView& values,
                bool weighted) const;

  const LayerState& state_;
  Problem problem_;
  BackendChoice choice_;
  AdapterTables tables_;
  bool fuses_adapters_ = true;
  Hooks hooks_;
  std::unique_ptr<Runner> runner_;
  const Differentiable* differentiable_ = nullptr;  // `runner_`, if it is that
};

}  // namespace moiety
