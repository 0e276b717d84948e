#include "layer/compute/block_backward.hpp"

#include "core/score_gradient.hpp"
#include "core/threads.hpp"

namespace moiety {
namespace {

// The bits of `ForwardStamp::form`.
constexpr std::uint64_t kReplayed = 1;
constexpr std::uint64_t kGivenLogits = 2;

std::uint64_t form_of(const LayerBatch& batch) {
  return (batch.replay.ids.defined() ? kReplayed : 0) | (batch.router_logits.defined() ? kGivenLogits : 0);
}

ScoreGradient scores_of(const MoeBlock& block, const MoeBlock::Kept& kept) {
  return {.config = block.config.router,
          .tokens = kept.products.shape[0],
          .experts = static_cast<int>(block.experts()),
          .top_k = block.config.experts.top_k,
          .products = Strided(kept.products),
          .bias = Strided(block.weights.router.bias),
          .expert_scale = Strided(block.weights.router.expert_scale)};
}

void run_scores(const ScoreGradient& work, const LayerState& state, Stream stream) {
  if (!state.on_host()) return run_on_gpu(work, state.device(), stream);
  cpu::parallel_for(state.threads, work.tokens, [&](std::int64_t token) { work.write(token, LoneThread()); });
}

bool wants(std::span<const AdapterGradients> adapters, Target target) {
  return std::ranges::any_of(adapters, [&](const AdapterGradients& each) { return each.factors[target].defined(); });
}

}  // namespace

BlockBackward::BlockBackward(const MoeBlock& block)
    : block_(block),
      router_(block.state, *block.chain.backend().builtin, Target::kRouter, block.weights.router.weight) {
  const TensorView& gate = block.weights.router.shared_gate;
  if (gate.defined())
    shared_gate_.emplace(block.state, *block.chain.backend().builtin, Target::kSharedExpertGate, gate);
}

BlockBackward::Scratch BlockBackward::take_scratch(Arena& arena, std::int64_t tokens) const {
  const Device device = block_.state.device();
  Scratch scratch;
  scratch.routing_weights = take_view(arena, DType::kF32, device, {tokens, block_.config.experts.top_k});
  scratch.products = take_view(arena, DType::kF32, device, {tokens, block_.experts()});
  if (shared_gate_) scratch.shared_gate = take_view(arena, DType::kF32, device, {tokens});
  scratch.latent = block_.chain.take_latent_gradients(arena, tokens);
  return scratch;
}

auto BlockBackward::pass() const {
  const auto bytes_for = [this](std::int64_t tokens) {
    Arena arena;
    take_scratch(arena, tokens);
    return arena.used() + std::max({block_.chain.backward_bytes(tokens), router_.workspace_bytes(tokens),
                                    shared_gate_ ? shared_gate_->workspace_bytes(tokens) : 0});
  };
  return BackwardPass(block_.state, *block_.chain.backend().builtin, block_.config.experts.top_k, bytes_for);
}

std::size_t BlockBackward::workspace_bytes(std::int64_t tokens) const { return pass().workspace_bytes(tokens); }

std::size_t BlockBackward::saved_bytes(std::int64_t tokens) const {
  check_tokens(tokens, block_.config.experts.top_k);
  Arena arena;
  block_.take_kept(arena, tokens);
  return arena.used();
}

MoeBlock::Kept BlockBackward::kept_in(const Saved& saved, Workspace workspace) const {
  check_saved_memory(saved.memory, saved_bytes(saved.stamp.tokens), saved.stamp.tokens, workspace);
  Arena arena(saved.memory.data);
  return block_.take_kept(arena, saved.stamp.tokens);
}

Saved BlockBackward::forward(const LayerBatch& batch, Workspace saved_memory, Workspace workspace,
                             Stream stream) const {
  block_.check_forward(batch);
  check_input_survives(batch.input, batch.output);
  const Saved saved{saved_memory, stamp_of(block_.state, batch.input.shape[0], form_of(batch))};
  block_.forward(batch, workspace, stream, kept_in(saved, workspace));
  return saved;
}

void BlockBackward::logits(const Saved& saved, const TensorView& logits, Stream stream) const {
  const LayerState& state = block_.state;
  check_stamp(state, saved.stamp, saved.stamp.tokens, saved.stamp.form);
  if ((saved.stamp.form & kReplayed) != 0) {
    fail(ErrorCode::kInvalidArgument, "logits: the routing was replayed, so the router has not run");
  }
  check_writable("logits", logits, Holds::kFloats, state.device(), {saved.stamp.tokens, block_.experts()});
  ScoreGradient work = scores_of(block_, kept_in(saved, {}));
  work.logits = Strided(logits);
  const SwapLock::Reading no_swaps(state.forwards, stream);
  state.check_unchanged_since(saved.stamp);
  if (work.tokens > 0) run_scores(work, state, stream);
}

void BlockBackward::check(const LayerBatch& batch, const LayerGradients& gradients) const {
  const Device device = block_.state.device();
  const CallChecks checks(batch.input, device, block_.hidden(), block_.config.experts);
  const std::int64_t tokens = checks.tokens();
  const bool replayed = batch.replay.ids.defined();
  block_.check_routing(batch, checks);
  checks.output_gradient(gradients.output);
  check_gradient_has_tensor("logits_gradient", gradients.logits, !replayed, "logits, as its routing is replayed");
  check_gradient_has_tensor("router_logits_gradient", gradients.router_logits, batch.router_logits.defined(),
                            "router_logits");
  check_gradient_has_tensor("expert_weights_gradient", gradients.replay_weights, replayed, "replay");
  check_optional("logits_gradient", gradients.logits, Holds::kFloats, device, {tokens, block_.experts()});
  check_result("input_gradient", gradients.input, device, {tokens, block_.hidden()},
               {&batch.input, &batch.replay.weights, &gradients.output, &gradients.logits});
  check_result("router_logits_gradient", gradients.router_logits, device, {tokens, block_.experts()},
               {&batch.input, &gradients.output, &gradients.logits, &gradients.input});
  check_result("expert_weights_gradient", gradients.replay_weights, device, {tokens, block_.config.experts.top_k},
               {&batch.input, &batch.replay.weights, &gradients.output, &gradients.input});
}

void BlockBackward::backward(const Saved& saved, const LayerBatch& batch, const LayerGradients& gradients,
                             Workspace workspace, Stream stream) const {
  check(batch, gradients);
  const std::uint64_t form = form_of(batch);
  check_stamp(block_.state, saved.stamp, batch.input.shape[0], form);
  const MoeBlock::Kept kept = kept_in(saved, workspace);
  const Batch routed{.input = batch.input,
                     .routing = (form & kReplayed) != 0 ? batch.replay : kept.routing,
                     .adapters = batch.adapters,
                     .expert_map = block_.expert_map(),
                     .shared_weights = kept.shared_weights};
  const auto run = [&](Chunk chunk, const Batch& piece, const BackwardContext& context) {
    const LayerGradients its_gradients{.output = chunk.of(gradients.output),
                                       .logits = chunk.of(gradients.logits),
                                       .input = chunk.of(gradients.input),
                                       .router_logits = chunk.of(gradients.router_logits),
                                       .replay_weights = chunk.of(gradients.replay_weights)};
    run_chunk(piece, kept.of(chunk), form, its_gradients, context);
  };
  const auto check_ids = [&] { block_.check_ids(batch); };
  pass().run(saved, routed, {.adapters = gradients.adapters, .workspace = workspace, .stream = stream}, check_ids, run);
}

void BlockBackward::run_chunk(const Batch& batch, const MoeBlock::Kept& kept, std::uint64_t form,
                              const LayerGradients& gradients, BackwardContext context) const {
  Arena arena(context.workspace.data);
  const Scratch scratch = take_scratch(arena, batch.input.shape[0]);
  context.workspace = after(context.workspace, arena.used());

  const bool to_input = gradients.input.defined();
  const bool through_router = form == 0 && (to_input || wants(context.adapters, Target::kRouter));
  const bool through_scores = through_router || gradients.router_logits.defined();
  const bool through_gate = shared_gate_ && (to_input || wants(context.adapters, Target::kSharedExpertGate));
  block_.chain.backward({.batch = batch,
                         .output_gradient = gradients.output,
                         .input_gradient = gradients.input,
                         .routing_gradient = through_scores ? scratch.routing_weights : gradients.replay_weights,
                         .shared_weights_gradient = through_gate ? scratch.shared_gate : TensorView()},
                        kept.chain, scratch.latent, context);

  ScoreGradient work = scores_of(block_, kept);
  if (through_scores) {
    work.ids = Strided(kept.routing.ids);
    work.weights_gradient = Strided(scratch.routing_weights);
    work.logits_gradient = Strided(gradients.logits);
    work.products_gradient = Strided(through_router ? scratch.products : gradients.router_logits);
  }
  if (through_gate) {
    work.shared_weights = Strided(kept.shared_weights);
    work.shared_gradient = Strided(scratch.shared_gate);
  }
  if (through_scores || through_gate) run_scores(work, block_.state, context.stream);

  const auto step_from = [&](const TensorView& output_gradient) {
    return BackwardStep{.batch = {.input = batch.input, .adapters = batch.adapters},
                        .output_gradient = output_gradient,
                        .input_gradient = gradients.input,
                        .addend = gradients.input};
  };
  through_router ? router_.run(step_from(scratch.products), context) : clear_unreached(context, Target::kRouter);
  if (through_gate) shared_gate_->run(step_from(scratch.shared_gate.split(0, batch.input.shape[0])), context);
}

}  // namespace moiety
