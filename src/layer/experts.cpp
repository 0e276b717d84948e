#include "moiety/experts.hpp"

#include <array>
#include <limits>

#include "core/field_checks.hpp"
#include "core/tensor_checks.hpp"
#include "core/text.hpp"
#include "layer/checks/call_checks.hpp"
#include "layer/checks/setup_checks.hpp"
#include "layer/compute/adapted_runner.hpp"
#include "layer/compute/backward_pass.hpp"
#include "layer/compute/fp8_input.hpp"
#include "layer/compute/layer_rules.hpp"
#include "layer/compute/sharded_runner.hpp"
#include "layer/loading.hpp"
#include "layer/weight_updates.hpp"
#include "moiety/detail/adapter_files.hpp"
#include "moiety/detail/packed_parts.hpp"

namespace moiety {

struct Experts::Impl {
  Impl(const ExpertsConfig& config, const ExpertWeights& routed, const ExpertWeights& shared, const Options& options)
      : state(adapter_rules_of({.routed = routed, .shared = shared}, options), options),
        runner(state, config, routed, shared, options) {}

  // All but the output.
  CallChecks check(const Batch& batch) const {
    const Problem& problem = runner.problem();
    const CallChecks checks(batch.input, problem.device, problem.routed.hidden(), problem.config,
                            batch.input.dtype == DType::kF8E4M3 ? Holds::kE4M3 : Holds::kFloats);
    if (batch.slab_counts.defined()) {
      if (problem.shared.defined()) {
        fail(ErrorCode::kInvalidArgument,
             "slab_counts: a token may lie in several slabs, so its shared expert must run apart from these experts");
      }
      checks.slabs(batch, problem.routed.experts());
    } else {
      checks.routing("routing", batch.routing);
    }
    check_range("expected_pairs", batch.expected_pairs, 0, std::numeric_limits<std::int32_t>::max());
    check_input_scales(batch);
    if (batch.input_scales.defined() && !state.on_host() && runner.choice().registered()) {
      fail(ErrorCode::kUnsupported, "input: on a GPU, the back end '{}' does not take f8_e4m3", runner.choice().name);
    }
    checks.adapters(batch.adapters);
    check_optional("expert_map", batch.expert_map, Holds::kIds, problem.device, {kAnySize});
    if (batch.expert_map.defined() && batch.expert_map.shape[0] == 0) {
      fail(ErrorCode::kInvalidArgument, "expert_map: it is empty; expected an entry for each expert id");
    }
    check_optional("shared_weights", batch.shared_weights, Holds::kFloats, problem.device, {checks.tokens()});
    if (batch.shared_weights.defined() && !problem.shared.defined()) {
      fail(ErrorCode::kInvalidArgument, "shared_weights: there is no shared expert to scale");
    }
    return checks;
  }

  CallChecks check_for_backward(const Batch& batch) const {
    require_backward(runner.why_not_differentiable());
    if (batch.slab_counts.defined()) fail(ErrorCode::kUnsupported, "slab_counts: slabs have no backward pass");
    if (batch.input.dtype == DType::kF8E4M3) fail(ErrorCode::kUnsupported, "input: f8_e4m3 has no backward pass");
    return check(batch);
  }

  void check_ids(const Batch& batch) const {
    const ExpertLookup experts(batch, runner.problem().routed.experts());
    check_expert_ids("routing", experts, runner.problem().config.top_k);
    check_adapter_ids(state.pool.lookup(batch), batch.input.shape[0], experts);
  }

  std::size_t needed_bytes(std::int64_t tokens, bool slabs) const {
    check_tokens(tokens, runner.problem().config.top_k);
    return tokens == 0 ? 0 : runner.capped_workspace_bytes(tokens, {.slabs = slabs, .fp8_input = true});
  }

  // The batch is checked.
  void forward(const Batch& batch, Workspace workspace, Stream stream, const Preactivations& kept = {}) const {
    const std::int64_t tokens = batch.input.shape[0];
    if (tokens == 0) return;
    const bool slabs = batch.slab_counts.defined();
    workspace = align_workspace(workspace, needed_bytes(tokens, slabs), tokens,
                                slabs ? "slab_workspace_bytes" : "workspace_bytes");

    const SwapLock::Reading no_swaps(state.forwards, stream);
    state.throw_faults();
    if (state.on_host()) check_ids(batch);
    runner.run(batch, workspace, stream, {}, kept);
  }

  Preactivations take_kept(Arena& arena, std::int64_t tokens) const {
    const Problem& problem = runner.problem();
    return Preactivations::take(arena, problem.routed, problem.shared, problem.device, tokens, problem.config.top_k);
  }

  std::size_t saved_bytes(std::int64_t tokens) const {
    check_tokens(tokens, runner.problem().config.top_k);
    Arena arena;
    take_kept(arena, tokens);
    return arena.used();
  }

  Preactivations kept_in(const Saved& saved, Workspace workspace) const {
    check_saved_memory(saved.memory, saved_bytes(saved.stamp.tokens), saved.stamp.tokens, workspace);
    Arena arena(saved.memory.data);
    return take_kept(arena, saved.stamp.tokens);
  }

  auto backward_pass() const {
    return BackwardPass(state, *runner.choice().builtin, runner.problem().config.top_k,
                        [this](std::int64_t tokens) { return runner.backward_bytes(tokens); });
  }

  // Of experts that were loaded from a checkpoint.
  std::vector<Tensor> storage;
  std::shared_ptr<const formats::LayerSpec> spec;

  LayerState state;
  AdaptedRunner runner;
};

Experts::Experts(const ExpertsConfig& config, const ExpertWeights& routed, const ExpertWeights& shared,
                 const Options& options) {
  check_fields(options);
  check_experts(config, routed, shared);
  impl_ = std::make_shared<Impl>(config, routed, shared, options);
  impl_->state.forwards.owner = impl_;
  impl_->needed_bytes(1, false);  // refuses a cap that no batch fits
  join_adapter_group(impl_->state, config.top_k);
}

Experts detail::Checkpoint::load_experts(int index, const ExpertsConfig& config, const LoadOptions& options) {
  check_fields(config);
  formats::LayerRequest request = request_for(index, options, options);
  request.opened = stored_.get();
  formats::LoadedLayer loaded = formats::load_layer(request);
  Experts experts(config, loaded.weights.routed, {}, options);
  Experts::Impl& impl = *experts.impl_;
  impl.storage = std::move(loaded.storage);
  impl.spec = std::move(loaded.spec);
  release_repacked(std::array{&impl.runner}, loaded.weights, impl.storage);
  return experts;
}

HostAdapter detail::AdapterFiles::read(const Experts& experts) {
  formats::LoadedFactors factors = formats::read_layer_of(*stored_, *experts.impl_->spec);
  naming(folder_, [&] { experts.impl_->state.pool.rules().check(factors.adapter); });
  return {factors.adapter, std::move(factors.storage), std::move(factors.notes)};
}

std::vector<std::int64_t> detail::PackedParts::bytes(const Experts& experts) {
  const PackedStore* store = experts.impl_->runner.packed_store();
  return store == nullptr ? std::vector<std::int64_t>() : store->part_bytes();
}

void detail::PackedParts::move(Experts& experts, std::span<const TensorView> parts, bool fill, Stream stream) {
  AdaptedRunner& runner = experts.impl_->runner;
  const std::vector<std::int64_t> sizes = bytes(experts);
  if (sizes.empty() || parts.size() != sizes.size()) {
    fail(ErrorCode::kInvalidArgument, "parts: there are {}, and the packed weights have {}", parts.size(),
         sizes.size());
  }
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    check_writable("parts", parts[i], Holds::kU8, experts.device(), {runner.problem().routed.experts(), sizes[i]});
  }
  runner.packed_store()->move_to(parts, fill, stream);
  std::vector<const void*> released;
  runner.release_quantized_weights(released);
}

void detail::PackedParts::unpack(const Experts& experts, const ExpertWeights& routed, Stream stream) {
  const AdaptedRunner& runner = experts.impl_->runner;
  if (bytes(experts).empty()) fail(ErrorCode::kInvalidArgument, "these experts are not packed");
  check_experts(runner.problem().config, routed, {});
  runner.packed_store()->unpack(routed, stream);
}

Experts::Experts(Experts&&) noexcept = default;
Experts& Experts::operator=(Experts&&) noexcept = default;
Experts::~Experts() = default;

std::size_t Experts::workspace_bytes(std::int64_t tokens) const {
  return with_room_to_align(impl_->needed_bytes(tokens, false));
}

std::size_t Experts::slab_workspace_bytes(std::int64_t rows) const {
  return with_room_to_align(impl_->needed_bytes(rows, true));
}

void Experts::forward(const Batch& batch, Workspace workspace, Stream stream) const {
  with_adapter_group(impl_->state, stream, [&] {
    impl_->check(batch).output(batch.output);
    impl_->forward(batch, workspace, stream);
  });
}

std::optional<std::string> Experts::why_not_differentiable() const { return impl_->runner.why_not_differentiable(); }

std::size_t Experts::saved_bytes(std::int64_t tokens) const {
  require_backward(why_not_differentiable());
  return impl_->saved_bytes(tokens);
}

Saved Experts::forward_for_backward(const Batch& batch, Workspace saved_memory, Workspace workspace,
                                    Stream stream) const {
  impl_->check_for_backward(batch).output(batch.output);
  check_input_survives(batch.input, batch.output);
  const Saved saved{saved_memory, stamp_of(impl_->state, batch.input.shape[0])};
  impl_->forward(batch, workspace, stream, impl_->kept_in(saved, workspace));
  return saved;
}

std::size_t Experts::backward_workspace_bytes(std::int64_t tokens) const {
  require_backward(why_not_differentiable());
  return impl_->backward_pass().workspace_bytes(tokens);
}

void Experts::backward(const Saved& saved, const Batch& batch, const Gradients& gradients, Workspace workspace,
                       Stream stream) const {
  impl_->check_for_backward(batch).output_gradient(gradients.output);
  check_results(batch, gradients);
  check_stamp(impl_->state, saved.stamp, batch.input.shape[0], 0);
  const Preactivations kept = impl_->kept_in(saved, workspace);
  Batch inputs = batch;
  inputs.output = {};
  const auto run = [&](Chunk chunk, const Batch& piece, const BackwardContext& context) {
    impl_->runner.backward({.batch = piece,
                            .kept = kept.of(chunk),
                            .output_gradient = chunk.of(gradients.output),
                            .input_gradient = chunk.of(gradients.input),
                            .routing_gradient = chunk.of(gradients.routing_weights),
                            .shared_weights_gradient = chunk.of(gradients.shared_weights)},
                           context);
  };
  const auto check_ids = [&] { impl_->check_ids(batch); };
  const BackwardContext context{.adapters = gradients.adapters, .workspace = workspace, .stream = stream};
  impl_->backward_pass().run(saved, inputs, context, check_ids, run);
}

void Experts::weights_changed(Stream stream) {
  impl_->state.pool.between_calls([&] { change_weights(impl_->state, std::array{&impl_->runner}, {}, true, stream); });
}

AdapterPool& Experts::adapters() { return impl_->state.adapters; }
std::uint32_t Experts::take_faults(Stream stream) { return impl_->state.take_faults(stream); }
Device Experts::device() const { return impl_->state.device(); }
const std::string& Experts::backend() const { return impl_->runner.choice().name; }
std::size_t Experts::copied_bytes() const { return impl_->runner.copied_bytes(); }

}  // namespace moiety
