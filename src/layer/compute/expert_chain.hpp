#pragma once

#include <optional>
#include <span>
#include <vector>

#include "layer/compute/adapted_linear.hpp"
#include "moiety/layer.hpp"

namespace moiety {

/// All of a layer that follows its router:
///
///     output = latent_out(routed experts(latent_in(x))) + shared expert(x)
///
/// Most layers have no latent projections, and one runner then computes the routed and the shared experts together.
/// The shared expert gets a runner of its own if the two have different inputs: in a latent layer, and where tokens
/// travel to their routed experts in other processes. The chain then runs in steps:
///
/// 1. `project_in`.
/// 2. `run_shared_early`, where tokens travel, since it can overlap with that.
/// 3. `routed().run`, in whichever process holds the experts.
/// 4. `finish`.
class ExpertChain {
 public:
  /// What `run` keeps for a backward.
  struct Kept {
    Preactivations preactivations;
    TensorView latent_input;  // these two [T, D], f32: of the routed experts
    TensorView latent_output;

    Kept of(Chunk chunk) const { return {preactivations.of(chunk), chunk.of(latent_input), chunk.of(latent_output)}; }
  };
  /// Those of the two latent tensors of `Kept`.
  struct LatentGradients {
    TensorView input;
    TensorView output;
  };

  struct Scratch {
    TensorView latent;   // [T, D], f32: the routed experts' input, and then their output
    TensorView partial;  // [T, H], f32: whichever of the output's two terms is ready first
    Workspace runner;    // the steps use it in turn
  };

  /// The arguments are already checked.
  ExpertChain(const LayerState& state, const ExpertsConfig& config, const LayerWeights& weights,
              const LayerOptions& options);

  /// All but `runner`.
  Scratch take_scratch(Arena& arena, std::int64_t tokens) const;
  /// The size of `Scratch::runner`, if the routed experts get `routed_rows` rows and the other steps `tokens`. The rest
  /// of the call takes `besides` bytes, which count against `max_workspace_bytes`.
  std::size_t runner_bytes(std::int64_t tokens, std::int64_t routed_rows, BatchForm routed_form,
                           std::size_t besides) const;

  /// The whole chain, in this process. The batch is not empty, and may be shorter than `scratch`.
  void run(const Batch& batch, const Scratch& scratch, Stream stream, const Kept& kept = {}) const;

  Kept take_kept(Arena& arena, std::int64_t tokens) const;
  LatentGradients take_latent_gradients(Arena& arena, std::int64_t tokens) const;
  std::size_t backward_bytes(std::int64_t tokens) const;
  /// Of `run`. The step's `kept` and `addend` are not given.
  void backward(BackwardStep step, const Kept& kept, const LatentGradients& latent,
                const BackwardContext& context) const;

  // The steps all take the same batch, which may be empty.

  /// Runs latent_in, if the layer has it, and returns the batch for the routed experts.
  Batch project_in(const Batch& batch, const Scratch& scratch, Stream stream) const;
  /// Leaves the shared expert's output in `scratch.partial`.
  void run_shared_early(const Batch& batch, const Scratch& scratch, Stream stream) const;
  const AdaptedRunner& routed() const { return routed_; }
  /// Runs latent_out and, unless it `ran_early`, the shared expert. The later of the two adds the other's output.
  void finish(const Batch& batch, const Scratch& scratch, bool ran_early, Stream stream,
              const TensorView& kept_of_shared = {}) const;

  /// If not, the routed experts write the layer's output, and `finish` only adds `scratch.partial` to it.
  bool is_latent() const { return latent_in_.has_value(); }
  /// That of the routed experts. The other steps run on its `builtin`.
  const BackendChoice& backend() const { return routed_.choice(); }
  std::span<AdaptedRunner* const> runners() { return runners_; }
  std::size_t copied_bytes() const;

 private:
  /// [T, D] in f32, or nothing for a layer that is not latent.
  TensorView take_latent(Arena& arena, std::int64_t tokens) const;
  void run_shared(const Batch& batch, const TensorView& output, const TensorView& addend, Workspace workspace,
                  Stream stream, const TensorView& kept = {}) const;

  const LayerState& state_;
  const std::int64_t hidden_;
  AdaptedRunner routed_;  // with the shared expert, unless that is `shared_`
  std::optional<AdaptedLinear> latent_in_;
  std::optional<AdaptedLinear> latent_out_;
  std::optional<AdaptedRunner> shared_;
  std::vector<AdaptedRunner*> runners_;
};

}  // namespace moiety
