// One step of a backward pass: a back end's backward, joined to the layer's adapters.
#pragma once

#include <memory>
#include <mutex>
#include <span>

#include "core/builtin.hpp"
#include "layer/compute/chunks.hpp"
#include "layer/compute/layer_state.hpp"
#include "moiety/gradients.hpp"

namespace moiety {

/// Under which targets the pool keeps the adapters of an expert's three matrices.
struct ExpertTargets {
  Target gate;
  Target up;
  Target down;
};
inline constexpr ExpertTargets kRoutedExpertTargets{Target::kGate, Target::kUp, Target::kDown};
inline constexpr ExpertTargets kSharedTargets{Target::kSharedGate, Target::kSharedUp, Target::kSharedDown};

/// The pool's tables for the matrices of one step.
struct AdapterTables {
  ExpertFactors routed;
  ExpertFactors shared;
  ExpertTargets shared_targets = kSharedTargets;
};

/// What a forward keeps of its experts for a backward. See `take_preactivations`.
struct Preactivations {
  TensorView routed;
  TensorView shared;

  static Preactivations take(Arena& arena, const ExpertWeights& routed, const ExpertWeights& shared, Device device,
                             std::int64_t tokens, int top_k);
  Preactivations of(Chunk chunk) const { return {chunk.of(routed), chunk.of(shared)}; }
};

/// What all steps over one chunk of a batch share.
struct BackwardContext {
  std::span<const AdapterGradients> adapters;
  bool accumulates = false;  // an earlier chunk has written the adapters' gradients
  Workspace workspace;       // aligned; the steps use it in turn
  Stream stream;
};

/// The fields are those of `BackwardCall`, and are checked. The batch is not empty.
struct BackwardStep {
  Batch batch;
  Preactivations kept;
  TensorView output_gradient;
  TensorView input_gradient;
  TensorView addend;  // of `input_gradient`, and may be it
  TensorView routing_gradient;
  TensorView shared_weights_gradient;
};

/// Does nothing if none of the step's results is wanted. The caller holds the layer's `SwapLock`.
void run_backward(const Differentiable& pass, const LayerState& state, const AdapterTables& tables,
                  const BackwardStep& step, const BackwardContext& context);

/// The backward of a dense product that no runner computes. See `DenseProblem`.
class DenseBackward {
 public:
  /// The pool of `state` keeps the product's adapters under `target`. Without `weight` it is the update alone.
  DenseBackward(const LayerState& state, const BuiltinBackend& backend, Target target, const TensorView& weight);

  std::size_t workspace_bytes(std::int64_t tokens) const { return prepared().backward_workspace_bytes(tokens); }
  void run(const BackwardStep& step, const BackwardContext& context) const;

 private:
  /// On a GPU, on first use, so that a layer that only infers pays nothing for it.
  const Differentiable& prepared() const;

  const LayerState& state_;
  const BuiltinBackend& backend_;
  Target target_;
  TensorView weight_;
  mutable std::once_flag once_;
  mutable std::unique_ptr<Differentiable> pass_;
};

/// Writes zeros to a float tensor, if it is given.
void clear(const TensorView& view, Stream stream);
/// Writes zeros to the wanted gradients of a matrix that no gradient reaches.
void clear_unreached(const BackwardContext& context, Target target);

}  // namespace moiety
