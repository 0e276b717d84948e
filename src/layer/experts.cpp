#include "moiety/experts.hpp"

#include "core/text.hpp"
#include "layer/call_checks.hpp"
#include "layer/setup_checks.hpp"
#include "layer/stage.hpp"
#include "layer/tensor_checks.hpp"

namespace moiety {

struct Experts::Impl {
  Impl(const ExpertsConfig& config, const ExpertWeights& routed, const ExpertWeights& shared, const Options& options)
      : context({.routed = routed, .shared = shared}, options), stage(context, config, routed, shared, options) {}

  void check(const Batch& batch) const {
    const Problem& problem = stage.problem();
    const CallChecks checks(batch.input, problem.device, problem.routed.hidden(), problem.config);
    checks.output(batch.output);
    checks.routing("routing", batch.routing);
    checks.adapters(batch.adapters);
    check_optional("expert_map", batch.expert_map, Holds::kIds, problem.device, {kAnySize});
    if (batch.expert_map.defined() && batch.expert_map.shape[0] == 0) {
      fail(ErrorCode::kInvalidArgument, "expert_map: it is empty; expected an entry for each expert id");
    }
    check_optional("shared_weights", batch.shared_weights, Holds::kFloats, problem.device, {checks.tokens()});
    if (batch.shared_weights.defined() && !problem.shared.defined()) {
      fail(ErrorCode::kInvalidArgument, "shared_weights: there is no shared expert to scale");
    }
  }

  Context context;
  Stage stage;
};

Experts::Experts(const ExpertsConfig& config, const ExpertWeights& routed, const ExpertWeights& shared,
                 const Options& options) {
  check_options(options);
  check_experts(config, routed, shared);
  impl_ = std::make_unique<Impl>(config, routed, shared, options);
}

Experts::Experts(Experts&&) noexcept = default;
Experts& Experts::operator=(Experts&&) noexcept = default;
Experts::~Experts() = default;

std::size_t Experts::workspace_bytes(std::int64_t tokens) const {
  check_tokens(tokens, impl_->stage.problem().config.top_k);
  return tokens == 0 ? 0 : with_room_to_align(impl_->stage.runner().workspace_bytes(tokens));
}

void Experts::forward(const Batch& batch, Workspace workspace, Stream stream) const {
  const Context& context = impl_->context;
  const Stage& stage = impl_->stage;
  impl_->check(batch);
  const std::int64_t tokens = batch.input.shape[0];
  if (tokens == 0) return;
  workspace = align_workspace(workspace, stage.runner().workspace_bytes(tokens), tokens);

  const SwapLock::Reading no_swaps(context.forwards);
  if (context.on_host()) {
    check_expert_ids("routing", {batch, stage.problem().routed.experts()}, stage.problem().config.top_k);
    check_adapter_ids(context.pool.lookup(batch.adapters), tokens);
  }
  stage.run(batch, workspace, stream);
}

void Experts::weights_changed(Stream stream) {
  const std::lock_guard between_forwards(impl_->context.forwards);
  impl_->stage.runner().weights_changed(stream);
}

AdapterPool& Experts::adapters() { return impl_->context.adapters; }
std::uint32_t Experts::take_faults(Stream stream) { return impl_->context.take_faults(stream); }
Device Experts::device() const { return impl_->context.device(); }
const std::string& Experts::backend() const { return impl_->stage.choice().name; }
std::size_t Experts::copied_bytes() const { return impl_->stage.runner().copied_bytes(); }

}  // namespace moiety
