#include "moiety/experts.hpp"

#include "backends/backends.hpp"
#include "core/text.hpp"
#include "layer/call_checks.hpp"
#include "layer/fp8_input.hpp"
#include "layer/setup_checks.hpp"
#include "layer/stage.hpp"
#include "layer/tensor_checks.hpp"

namespace moiety {

struct Experts::Impl {
  Impl(const ExpertsConfig& config, const ExpertWeights& routed, const ExpertWeights& shared, const Options& options)
      : context({.routed = routed, .shared = shared}, options), stage(context, config, routed, shared, options) {}

  void check(const Batch& batch) const {
    const Problem& problem = stage.problem();
    const CallChecks checks(batch.input, problem.device, problem.routed.hidden(), problem.config,
                            batch.input.dtype == DType::kF8E4M3 ? Holds::kE4M3 : Holds::kFloats);
    check_input_scales(batch);
    if (batch.input_scales.defined() && !context.on_host() && stage.choice().backend.get() != &cuda_backend()) {
      fail(ErrorCode::kUnsupported, "input: on a GPU, the back end '{}' does not take f8_e4m3", stage.choice().name);
    }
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

  // The fast back ends read FP8 themselves, but their hooks do not.
  bool widens_input() const {
    return context.on_host() && (stage.problem().hooked || stage.choice().backend.get() != &cpu_backend());
  }
  // The workspace starts with that room.
  std::size_t input_bytes(std::int64_t tokens) const {
    return widens_input() ? widened_input_bytes(tokens, stage.problem().routed.hidden()) : 0;
  }
  std::size_t needed_bytes(std::int64_t tokens) const {
    return input_bytes(tokens) + stage.runner().workspace_bytes(tokens);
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
  return tokens == 0 ? 0 : with_room_to_align(impl_->needed_bytes(tokens));
}

void Experts::forward(const Batch& batch, Workspace workspace, Stream stream) const {
  const Context& context = impl_->context;
  const Stage& stage = impl_->stage;
  impl_->check(batch);
  const std::int64_t tokens = batch.input.shape[0];
  if (tokens == 0) return;
  workspace = align_workspace(workspace, impl_->needed_bytes(tokens), tokens);
  const std::size_t input_bytes = impl_->input_bytes(tokens);
  const Workspace rest{static_cast<std::byte*>(workspace.data) + input_bytes, workspace.bytes - input_bytes};

  const SwapLock::Reading no_swaps(context.forwards);
  if (context.on_host()) {
    check_expert_ids("routing", {batch, stage.problem().routed.experts()}, stage.problem().config.top_k);
    check_adapter_ids(context.pool.lookup(batch.adapters), tokens);
  }
  const bool widens = batch.input_scales.defined() && impl_->widens_input();
  stage.run(widens ? with_widened_input(batch, workspace.data) : batch, rest, stream);
}

void Experts::weights_changed(Stream stream) {
  const std::lock_guard between_forwards(impl_->context.forwards);
  impl_->stage.weights_changed(stream);
}

AdapterPool& Experts::adapters() { return impl_->context.adapters; }
std::uint32_t Experts::take_faults(Stream stream) { return impl_->context.take_faults(stream); }
Device Experts::device() const { return impl_->context.device(); }
const std::string& Experts::backend() const { return impl_->stage.choice().name; }
std::size_t Experts::copied_bytes() const { return impl_->stage.runner().copied_bytes(); }

}  // namespace moiety
