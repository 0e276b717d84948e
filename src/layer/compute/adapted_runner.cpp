#include "layer/compute/adapted_runner.hpp"

#include <algorithm>
#include <utility>

#include "backends/backends.hpp"
#include "core/text.hpp"
#include "layer/checks/call_checks.hpp"
#include "layer/checks/weight_checks.hpp"
#include "layer/compute/fp8_input.hpp"
#include "layer/compute/sharded_runner.hpp"

namespace moiety {
namespace {

ExpertFactors tables_of(const LayerState& state, const ExpertWeights& weights, ExpertTargets targets) {
  const auto table = [&](const Projection& matrix, Target target) {
    return matrix.weight.defined() ? state.pool.table(target) : nullptr;
  };
  return {table(weights.gate, targets.gate), table(weights.up, targets.up), table(weights.down, targets.down)};
}

bool shards_adapters(const LayerState& state, const ExpertWeights& routed) {
  return state.adapter_group != nullptr && routed.defined();
}

bool has_fp8(const ExpertWeights& weights) {
  const auto is_fp8 = [](const Projection& projection) { return projection.quantization.format == WeightFormat::kFp8; };
  return is_fp8(weights.gate) || is_fp8(weights.up) || is_fp8(weights.down);
}

bool uses_fp8_activations(const ExpertWeights& routed, const ExpertWeights& shared, const Options& options) {
  if (!options.fp8_activations || has_fp8(routed) || has_fp8(shared)) return options.fp8_activations;
  if (!routed.defined()) return false;  // a latent layer's shared expert may be plain
  fail(ErrorCode::kInvalidArgument, "fp8_activations: they need FP8 weights, and these experts have none");
}

}  // namespace

std::vector<TensorView*> quantized_views(Projection& projection) {
  if (!projection.quantized()) return {};
  Quantization& form = projection.quantization;
  return {&projection.weight, &form.scales, &form.zeros, &form.group_index, &form.global_scale};
}

AdaptedRunner::AdaptedRunner(const LayerState& state, const ExpertsConfig& config, const ExpertWeights& routed,
                             const ExpertWeights& shared, const Options& options, ExpertTargets shared_targets)
    : state_(state),
      problem_{.device = state.device(),
               .config = config,
               .routed = routed,
               .shared = shared,
               .threads = state.threads,
               .max_adapters = state.pool.capacity(),
               .max_rank = state.pool.capacity() > 0 ? state.pool.rules().max_rank : 0,
               .hooked = options.hooks.any() || shards_adapters(state, routed),
               .fp8_activations = uses_fp8_activations(routed, shared, options),
               .max_sms = state.max_sms},
      choice_(choose_backend(options.backend, options.adapters_as_hooks ? with_adapters_as_hooks(problem_) : problem_)),
      tables_{tables_of(state, routed, kRoutedExpertTargets), tables_of(state, shared, shared_targets), shared_targets},
      hooks_(options.hooks) {
  if ((options.adapters_as_hooks || choice_.registered()) && state.pool.capacity() > 0) hook_adapters_in();
  runner_ = choice_.backend->prepare(problem_);
  if (runner_ == nullptr) fail(ErrorCode::kUnsupported, "the back end '{}' prepared no runner", choice_.name);
  if (shards_adapters(state, routed)) {
    runner_ =
        with_sharded_adapters(std::move(runner_), problem_, state, std::bind_front(&AdaptedRunner::add_lora, this));
  }
  differentiable_ = dynamic_cast<const Differentiable*>(runner_.get());
}

std::optional<std::string> AdaptedRunner::why_not_differentiable() const {
  if (state_.adapter_group != nullptr) return "its adapters are sharded over several ranks";
  if (choice_.registered()) return text("it runs on the registered back end '{}'", choice_.name);
  if (!fuses_adapters_) return "it applies its adapters as hooks";
  if (hooks_.any()) return "it has hooks";
  if (differentiable_ == nullptr) return text("the back end '{}' has none", choice_.name);
  return std::nullopt;
}

void AdaptedRunner::hook_adapters_in() {
  problem_ = with_adapters_as_hooks(problem_);
  fuses_adapters_ = false;
  hooks_.after_gate_up = [this, next = std::move(hooks_.after_gate_up)](const HookCall& call) {
    const ExpertFactors& factors = call.shared ? tables_.shared : tables_.routed;
    const TensorView input = call.input.repeat(1, call.values.shape[1]);
    const std::int64_t width = (call.shared ? problem_.shared : problem_.routed).width();
    const bool weighted = !call.shared && problem_.config.weight_on_input;
    add_lora(call, factors.gate, input, call.values.slice(2, 0, width), weighted);
    add_lora(call, factors.up, input, call.values.slice(2, call.values.shape[2] - width, width), weighted);
    if (next) next(call);
  };
  hooks_.after_down = [this, next = std::move(hooks_.after_down)](const HookCall& call) {
    add_lora(call, (call.shared ? tables_.shared : tables_.routed).down, call.input, call.values, false);
    if (next) next(call);
  };
}

void AdaptedRunner::add_lora(const HookCall& call, const Factors* factors, const TensorView& input,
                             const TensorView& values, bool weighted) const {
  const SlotLookup slots = state_.pool.lookup(call.batch);
  if (factors == nullptr || !slots.any()) return;
  choice_.builtin->add_lora({
      .input = input,
      .values = values,
      .input_weights = weighted ? Strided(call.batch.routing.weights) : Strided(),
      .experts = call.shared ? ExpertLookup() : ExpertLookup(call.batch, problem_.routed.experts()),
      .slots = slots,
      .factors = factors,
      .factor_dtype = state_.pool.rules().dtype,
      .threads = state_.threads,
      .faults = state_.faults(),
      .stream = call.stream,
  });
}

void AdaptedRunner::weights_changed(Stream stream) const {
  check_orders("routed", problem_.routed, stream);
  check_orders("shared", problem_.shared, stream);
  runner_->weights_changed(stream);
}

void AdaptedRunner::release_quantized_weights(std::vector<const void*>& released) {
  if (!problem_.quantized() || !runner_->release_quantized_weights()) return;
  for (ExpertWeights* weights : {&problem_.routed, &problem_.shared}) {
    for (Projection* projection : {&weights->gate, &weights->up, &weights->down}) {
      for (TensorView* view : quantized_views(*projection)) released.push_back(std::exchange(view->data, nullptr));
    }
  }
}

// Whether an FP8 input must be converted to f32 first. On the host only the back end "cpu" reads FP8, and only without
// hooks.
bool AdaptedRunner::widens(BatchForm form) const {
  return form.fp8_input && state_.on_host() && (problem_.hooked || choice_.backend.get() != &cpu_backend());
}

std::int64_t AdaptedRunner::input_width() const {
  return (problem_.routed.defined() ? problem_.routed : problem_.shared).hidden();
}

std::size_t AdaptedRunner::workspace_bytes(std::int64_t tokens, BatchForm form) const {
  if (!form.slabs)
    return (widens(form) ? widened_input_bytes(tokens, input_width()) : 0) + runner_->workspace_bytes(tokens);
  const std::optional<std::size_t> bytes = widens(form) ? std::nullopt : runner_->slab_workspace_bytes(tokens);
  return bytes ? *bytes : chunk_bytes(tokens, form);
}

std::size_t AdaptedRunner::chunk_bytes(std::int64_t tokens, BatchForm form) const {
  Arena arena;
  take_expanded_ids(arena, tokens, problem_.config.top_k, input_width(), form.slabs);
  return arena.used() + workspace_bytes(tokens, {.fp8_input = form.fp8_input});
}

std::size_t AdaptedRunner::capped_workspace_bytes(std::int64_t tokens, BatchForm form, std::size_t besides) const {
  const std::size_t whole = workspace_bytes(tokens, form);
  const std::size_t cap = state_.max_workspace_bytes / Arena::kAlignment * Arena::kAlignment;
  if (state_.max_workspace_bytes == 0 || with_room_to_align(besides + whole) <= cap) return whole;
  const std::size_t least =
      round_up(with_room_to_align(besides + std::min(whole, chunk_bytes(1, form))), Arena::kAlignment);
  if (least > cap) {
    fail(ErrorCode::kInvalidArgument, "max_workspace_bytes: it is {}, and even in chunks {} tokens need {}",
         state_.max_workspace_bytes, tokens, least);
  }
  return cap - besides - Arena::kAlignment;
}

void AdaptedRunner::run(const Batch& batch, Workspace workspace, Stream stream, const TensorView& addend,
                        const Preactivations& kept) const {
  const std::int64_t tokens = batch.input.shape[0];
  const BatchForm form{.slabs = batch.slab_counts.defined(), .fp8_input = batch.input_scales.defined()};
  const bool readable = !form.slabs || (!widens(form) && runner_->slab_workspace_bytes(1).has_value());
  if (readable && workspace_bytes(tokens, form) <= workspace.bytes) {
    run_whole(batch, form, workspace, stream, addend, kept);
  } else {
    run_in_chunks(batch, form, workspace, stream, addend, kept);
  }
}

void AdaptedRunner::run_in_chunks(const Batch& batch, BatchForm form, Workspace workspace, Stream stream,
                                  const TensorView& addend, const Preactivations& kept) const {
  const std::int64_t tokens = batch.input.shape[0];
  const auto bytes_for = [&](std::int64_t length) { return chunk_bytes(length, form); };
  const std::int64_t length = chunk_length(tokens, workspace.bytes, bytes_for);
  if (bytes_for(length) > workspace.bytes) {
    fail(ErrorCode::kInvalidArgument, "workspace: even one token needs {} bytes, got {}", bytes_for(1),
         workspace.bytes);
  }
  for (std::int64_t first = 0; first < tokens; first += length) {
    const Chunk chunk{first, std::min(length, tokens - first)};
    Arena arena(workspace.data);
    ExpandedIds expanded = take_expanded_ids(arena, length, problem_.config.top_k, input_width(), form.slabs);
    const Batch piece = chunk_of(batch, chunk, problem_.routed.experts(), expanded);
    if (form.slabs || expanded.adapter_ids != nullptr) {
      choice_.builtin->expand_ids(expanded, problem_.device, state_.faults(), stream);
    }
    run_whole(piece, form, after(workspace, arena.used()), stream, chunk.of(addend), kept.of(chunk));
  }
}

void AdaptedRunner::run_whole(const Batch& batch, BatchForm form, Workspace workspace, Stream stream,
                              const TensorView& addend, const Preactivations& kept) const {
  if (widens(form)) {
    const std::size_t bytes = widened_input_bytes(batch.input.shape[0], input_width());
    return run_whole(with_widened_input(batch, workspace.data), {.slabs = form.slabs}, after(workspace, bytes), stream,
                     addend, kept);
  }
  Fused fused{.addend = addend,
              .faults = state_.faults(),
              .masked = form.slabs,
              .routed_preactivations = kept.routed,
              .shared_preactivations = kept.shared};
  if (fuses_adapters_) {
    fused.slots = state_.pool.lookup(batch);
    fused.routed = tables_.routed;
    fused.shared = tables_.shared;
    fused.mean_rank = state_.pool.mean_rank();
  }
  runner_->run({.batch = batch, .hooks = hooks_, .workspace = workspace, .stream = stream, .fused = fused});
}

}  // namespace moiety
