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

ExpertChain::Scratch ExpertChain::take_scratch(Arena& arena, std::int64_t tokens) const {
  const auto take_rows = [&](std::int64_t columns) {
    return TensorView::contiguous(arena.take<float>(tokens * columns), DType::kF32, state_.device(), {tokens, columns});
  };
  Scratch scratch;
  if (is_latent()) scratch.latent = take_rows(routed_.problem().routed.hidden());
  if (shared_) scratch.partial = take_rows(hidden_);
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

void ExpertChain::run(const Batch& batch, const Scratch& scratch, Stream stream) const {
  if (!is_latent()) return routed_.run(batch, scratch.runner, stream);
  const Chunk tokens{0, batch.input.shape[0]};
  const Scratch fitted{tokens.of(scratch.latent), tokens.of(scratch.partial), scratch.runner};
  routed_.run(project_in(batch, fitted, stream), fitted.runner, stream);
  finish(batch, fitted, false, stream);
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

void ExpertChain::finish(const Batch& batch, const Scratch& scratch, bool ran_early, Stream stream) const {
  if (is_empty(batch)) return;
  if (shared_ && !ran_early) {
    latent_out_->run({scratch.latent, batch.adapters, scratch.partial}, scratch.runner, stream);
    run_shared(batch, batch.output, scratch.partial, scratch.runner, stream);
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
                             Workspace workspace, Stream stream) const {
  shared_->run(
      {.input = batch.input, .adapters = batch.adapters, .output = output, .shared_weights = batch.shared_weights},
      workspace, stream, addend);
}

std::size_t ExpertChain::copied_bytes() const {
  std::size_t sum = 0;
  for (const AdaptedRunner* runner : runners_) sum += runner->copied_bytes();
  return sum;
}

}  // namespace moiety
