#include "layer/compute/expert_chain.hpp"

#include <algorithm>

#include "core/exchange.hpp"
#include "parallel/dispatch/registry.hpp"

namespace moiety {
namespace {

bool shared_runs_apart(const LayerWeights& weights, const ParallelOptions& parallel) {
  return weights.latent_in.weight.defined() || (parallel.any() && !takes_same_tokens(parallel));
}

bool is_empty(const Batch& batch) { return batch.input.shape[0] == 0; }

}  // namespace

ExpertChain::ExpertChain(const LayerState& state, const ExpertsConfig& config, const LayerWeights& weights,
                         const LayerOptions& options)
    : state_(state),
      hidden_(weights.router.weight.shape[1]),
      routed_(state, config, weights.routed,
              shared_runs_apart(weights, options.parallel) ? ExpertWeights() : weights.shared, options),
      runners_{&routed_} {
  const BuiltinBackend& builtin = *backend().builtin;
  if (weights.latent_in.weight.defined()) {
    runners_.push_back(&latent_in_.emplace(state, weights.latent_in, Target::kLatentIn, builtin).runner());
    runners_.push_back(&latent_out_.emplace(state, weights.latent_out, Target::kLatentOut, builtin).runner());
  }
  if (shared_runs_apart(weights, options.parallel) && weights.shared.defined()) {
    Options on_builtin = options;
    on_builtin.backend = builtin.name();
    const ExpertsConfig shared_only{.activation = config.activation};
    runners_.push_back(&shared_.emplace(state, shared_only, ExpertWeights(), weights.shared, on_builtin));
  }
}

TensorView ExpertChain::take_latent(Arena& arena, std::int64_t tokens) const {
  if (!is_latent()) return {};
  return take_view(arena, DType::kF32, state_.device(), {tokens, routed_.problem().routed.hidden()});
}

ExpertChain::Scratch ExpertChain::take_scratch(Arena& arena, std::int64_t tokens) const {
  Scratch scratch;
  scratch.latent = take_latent(arena, tokens);
  if (shared_) scratch.partial = take_view(arena, DType::kF32, state_.device(), {tokens, hidden_});
  return scratch;
}

std::size_t ExpertChain::runner_bytes(std::int64_t tokens, std::int64_t routed_rows, BatchForm routed_form,
                                      std::size_t besides) const {
  std::size_t bytes = routed_.capped_workspace_bytes(routed_rows, routed_form, besides);
  for (const AdaptedRunner* runner : runners_) {
    if (runner != &routed_) bytes = std::max(bytes, runner->capped_workspace_bytes(tokens, {}, besides));
  }
  return bytes;
}

void ExpertChain::run(const Batch& batch, const Scratch& scratch, Stream stream, const Kept& kept) const {
  if (!is_latent()) return routed_.run(batch, scratch.runner, stream, {}, kept.preactivations);
  const Chunk tokens{0, batch.input.shape[0]};
  const bool keeps = kept.latent_input.defined();
  Scratch fitted{keeps ? kept.latent_input : tokens.of(scratch.latent), tokens.of(scratch.partial), scratch.runner};
  Batch routed = project_in(batch, fitted, stream);
  if (keeps) routed.output = fitted.latent = kept.latent_output;
  routed_.run(routed, fitted.runner, stream, {}, {.routed = kept.preactivations.routed});
  finish(batch, fitted, false, stream, kept.preactivations.shared);
}

ExpertChain::Kept ExpertChain::take_kept(Arena& arena, std::int64_t tokens) const {
  const Problem& problem = routed_.problem();
  const ExpertWeights& shared = shared_ ? shared_->problem().shared : problem.shared;
  return {Preactivations::take(arena, problem.routed, shared, state_.device(), tokens, problem.config.top_k),
          take_latent(arena, tokens), take_latent(arena, tokens)};
}

ExpertChain::LatentGradients ExpertChain::take_latent_gradients(Arena& arena, std::int64_t tokens) const {
  return {take_latent(arena, tokens), take_latent(arena, tokens)};
}

std::size_t ExpertChain::backward_bytes(std::int64_t tokens) const {
  std::size_t bytes = 0;
  for (const AdaptedRunner* runner : runners_) bytes = std::max(bytes, runner->backward_bytes(tokens));
  return bytes;
}

void ExpertChain::backward(BackwardStep step, const Kept& kept, const LatentGradients& latent,
                           const BackwardContext& context) const {
  if (!is_latent()) {
    step.kept = kept.preactivations;
    return routed_.backward(step, context);
  }
  const Batch& batch = step.batch;
  latent_out_->runner().backward({.batch = {.input = kept.latent_output, .adapters = batch.adapters},
                                  .output_gradient = step.output_gradient,
                                  .input_gradient = latent.output},
                                 context);
  routed_.backward({.batch = {.input = kept.latent_input,
                              .routing = batch.routing,
                              .adapters = batch.adapters,
                              .expert_map = batch.expert_map},
                    .kept = {.routed = kept.preactivations.routed},
                    .output_gradient = latent.output,
                    .input_gradient = latent.input,
                    .routing_gradient = step.routing_gradient},
                   context);
  latent_in_->runner().backward({.batch = {.input = batch.input, .adapters = batch.adapters},
                                 .output_gradient = latent.input,
                                 .input_gradient = step.input_gradient},
                                context);
  if (!shared_) return;
  shared_->backward(
      {.batch = {.input = batch.input, .adapters = batch.adapters, .shared_weights = batch.shared_weights},
       .kept = {.shared = kept.preactivations.shared},
       .output_gradient = step.output_gradient,
       .input_gradient = step.input_gradient,
       .addend = step.input_gradient,
       .shared_weights_gradient = step.shared_weights_gradient},
      context);
}

Batch ExpertChain::project_in(const Batch& batch, const Scratch& scratch, Stream stream) const {
  Batch routed = batch;
  routed.shared_weights = {};
  if (!is_latent()) return routed;
  routed.input = routed.output = scratch.latent;
  if (!is_empty(batch)) latent_in_->run({batch.input, batch.adapters, scratch.latent}, scratch.runner, stream);
  return routed;
}

void ExpertChain::run_shared_early(const Batch& batch, const Scratch& scratch, Stream stream) const {
  if (shared_ && !is_empty(batch)) run_shared(batch, scratch.partial, {}, scratch.runner, stream);
}

void ExpertChain::finish(const Batch& batch, const Scratch& scratch, bool ran_early, Stream stream,
                         const TensorView& kept_of_shared) const {
  if (is_empty(batch)) return;
  if (shared_ && !ran_early) {
    latent_out_->run({scratch.latent, batch.adapters, scratch.partial}, scratch.runner, stream);
    run_shared(batch, batch.output, scratch.partial, scratch.runner, stream, kept_of_shared);
  } else if (is_latent()) {
    latent_out_->run({scratch.latent, batch.adapters, batch.output, scratch.partial}, scratch.runner, stream);
  } else if (shared_) {
    run_kernel(Summation{.rows = Strided(batch.output),
                         .terms = 1,
                         .addend = Strided(scratch.partial),
                         .output = Strided(batch.output),
                         .tokens = static_cast<int>(batch.input.shape[0]),
                         .hidden = static_cast<int>(hidden_)},
               {state_.device(), stream, state_.threads});
  }
}

void ExpertChain::run_shared(const Batch& batch, const TensorView& output, const TensorView& addend,
                             Workspace workspace, Stream stream, const TensorView& kept) const {
  shared_->run(
      {.input = batch.input, .adapters = batch.adapters, .output = output, .shared_weights = batch.shared_weights},
      workspace, stream, addend, {.shared = kept});
}

std::size_t ExpertChain::copied_bytes() const {
  std::size_t sum = 0;
  for (const AdaptedRunner* runner : runners_) sum += runner->copied_bytes();
  return sum;
}

}  // namespace moiety
