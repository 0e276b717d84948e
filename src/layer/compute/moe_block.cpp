#include "layer/compute/moe_block.hpp"

#include <algorithm>

#include "core/arena.hpp"
#include "core/tensor_checks.hpp"
#include "core/text.hpp"
#include "core/upload.hpp"
#include "layer/compute/layer_rules.hpp"

namespace moiety {
namespace {

bool given(const Routing& routing) { return routing.ids.defined() || routing.weights.defined(); }

Tensor make_expert_map(const std::vector<int>& local_experts, std::int64_t experts, Device device) {
  if (local_experts.empty()) return {};
  std::vector<std::int32_t> entries(experts, kNone);
  for (int local = 0; local < std::ssize(local_experts); ++local) entries[local_experts[local]] = local;
  return upload(entries, device);
}

Workspace take_bytes(Arena& arena, std::size_t bytes) { return {arena.take<std::byte>(bytes), bytes}; }

void copy_if_elsewhere(const TensorView& to, const TensorView& from, Stream stream) {
  if (to.defined() && to != from) copy(to, from, stream);
}

}  // namespace

MoeBlock::MoeBlock(const LayerConfig& config, const LayerWeights& weights, const LayerOptions& options)
    : config(config),
      weights(weights),
      state(adapter_rules_of(weights, options), options),
      chain(state, config.experts, weights, options),
      expert_map_(make_expert_map(options.local_experts, experts(), state.device())) {
  router_ = chain.backend().builtin->prepare_router({
      .device = state.device(),
      .config = config.router,
      .weights = weights.router,
      .top_k = config.experts.top_k,
      .threads = state.threads,
      .max_adapters = options.max_adapters,
      .max_rank = options.max_adapters > 0 ? options.max_rank : 0,
      .adapter_dtype = weights.routed.dtype(),
  });
}

Routing MoeBlock::take_routing(Arena& arena, std::int64_t tokens) const {
  return {take_view(arena, DType::kI32, state.device(), {tokens, config.experts.top_k}),
          take_view(arena, DType::kF32, state.device(), {tokens, config.experts.top_k})};
}

TensorView MoeBlock::take_shared_weights(Arena& arena, std::int64_t tokens) const {
  return weights.router.shared_gate.defined() ? take_view(arena, DType::kF32, state.device(), {tokens}) : TensorView();
}

MoeBlock::Kept MoeBlock::take_kept(Arena& arena, std::int64_t tokens) const {
  return {take_routing(arena, tokens), take_view(arena, DType::kF32, state.device(), {tokens, experts()}),
          take_shared_weights(arena, tokens), chain.take_kept(arena, tokens)};
}

MoeBlock::Scratch MoeBlock::take_scratch(Arena& arena, std::int64_t tokens) const {
  Scratch scratch;
  scratch.routing = take_routing(arena, tokens);
  scratch.shared_weights = take_shared_weights(arena, tokens);
  scratch.chain = chain.take_scratch(arena, tokens);
  if (tokens > 0) scratch.router = take_bytes(arena, router_->workspace_bytes(tokens));
  return scratch;
}

MoeBlock::Scratch MoeBlock::lay_out(void* memory, std::int64_t tokens, bool in_chunks, Reach reach) const {
  Arena arena(memory);
  Scratch scratch = take_scratch(arena, tokens);
  if (in_chunks) scratch.expanded = take_expanded_ids(arena, tokens, config.experts.top_k, hidden(), false);
  if (reach == Reach::kExperts) {
    scratch.chain.runner = take_bytes(arena, chain.runner_bytes(tokens, tokens, {}, arena.used()));
  }
  scratch.bytes = arena.used();
  return scratch;
}

std::int64_t MoeBlock::tokens_routed_at_once(std::int64_t tokens) const {
  const auto bytes_for = [&](std::int64_t length) {
    Arena arena;
    take_scratch(arena, length);
    return arena.used();
  };
  const std::size_t room = state.max_workspace_bytes / 2;
  return state.max_workspace_bytes == 0 || bytes_for(tokens) <= room ? tokens : chunk_length(tokens, room, bytes_for);
}

template <class Run>
void MoeBlock::for_each_chunk(const LayerBatch& batch, Workspace workspace, Stream stream, Reach reach, Run run) const {
  const std::int64_t tokens = batch.input.shape[0];
  const std::int64_t length = tokens_routed_at_once(tokens);
  void* memory = align_workspace(workspace, lay_out(nullptr, length, length < tokens, reach).bytes, tokens).data;
  const SwapLock::Reading no_swaps(state.forwards, stream);
  state.throw_faults();
  if (length == tokens) return run(Chunk{0, tokens}, batch, lay_out(memory, tokens, false, reach));

  check_ids(batch);  // before anything is written
  const Batch whole{.input = batch.input, .routing = batch.replay, .adapters = batch.adapters, .output = batch.output};
  for (std::int64_t first = 0; first < tokens; first += length) {
    const Chunk chunk{first, std::min(length, tokens - first)};
    Scratch scratch = lay_out(memory, chunk.tokens, true, reach);
    const Batch piece = chunk_of(whole, chunk, 0, scratch.expanded);
    if (scratch.expanded.adapter_ids != nullptr) {
      chain.backend().builtin->expand_ids(scratch.expanded, state.device(), state.faults(), stream);
    }
    run(chunk,
        {.input = piece.input,
         .adapters = piece.adapters,
         .output = piece.output,
         .router_logits = chunk.of(batch.router_logits),
         .replay = piece.routing,
         .record = {chunk.of(batch.record.ids), chunk.of(batch.record.weights)}},
        scratch);
  }
}

std::size_t MoeBlock::workspace_bytes(std::int64_t tokens) const {
  check_tokens(tokens, config.experts.top_k);
  if (tokens == 0) return 0;
  const std::int64_t length = tokens_routed_at_once(tokens);
  const std::size_t bytes = with_room_to_align(lay_out(nullptr, length, length < tokens, Reach::kExperts).bytes);
  // A shorter batch may split into fewer and longer chunks, which need more. The cap is enough for any of them.
  return length < tokens ? state.max_workspace_bytes : bytes;
}

void MoeBlock::check_routing(const LayerBatch& batch, const CallChecks& checks) const {
  checks.adapters(batch.adapters);
  checks.record(batch.record);
  check_optional("router_logits", batch.router_logits, Holds::kFloats, state.device(), {checks.tokens(), experts()});
  if (!given(batch.replay)) return;
  checks.routing("replay", batch.replay);
  if (batch.router_logits.defined()) {
    fail(ErrorCode::kInvalidArgument, "router_logits: a replayed routing leaves them unused; give one or the other");
  }
}

void MoeBlock::check_forward(const LayerBatch& batch) const {
  const CallChecks checks(batch.input, state.device(), hidden(), config.experts);
  checks.output(batch.output);
  if (!batch.token_counts.empty()) fail(ErrorCode::kInvalidArgument, "token_counts: they are for a reduce-scatter");
  check_routing(batch, checks);
}

void MoeBlock::check_ids(const LayerBatch& batch) const {
  if (!state.on_host()) return;
  check_adapter_ids(state.pool.lookup(batch), batch.input.shape[0]);
  check_expert_ids("replay", {{.routing = batch.replay}, experts()}, config.experts.top_k);
}

Routing MoeBlock::find_routing(const LayerBatch& batch, const Scratch& scratch, const TensorView& shared_weights,
                               Stream stream, const Kept& kept) const {
  const Routing& record = batch.record;
  const bool replayed = given(batch.replay);
  Routing routing = replayed ? batch.replay : scratch.routing;
  // The router writes straight into the record, unless that would round the weights and so change the output.
  if (!replayed && record.ids.defined()) routing.ids = record.ids;
  if (!replayed && record.weights.defined() && record.weights.dtype == DType::kF32) routing.weights = record.weights;
  if (!replayed && kept.defined()) routing = kept.routing;
  const bool has_products = !replayed && !batch.router_logits.defined();

  if (!replayed || shared_weights.defined()) {
    router_->route({
        .input = batch.input,
        .logits = batch.router_logits,
        .kept_logits = has_products ? kept.products : TensorView(),
        .routing = replayed ? Routing() : routing,
        .shared_weights = shared_weights,
        .slots = state.pool.lookup(batch),
        .router_factors = state.pool.table(Target::kRouter),
        .shared_gate_factors = state.pool.table(Target::kSharedExpertGate),
        .faults = state.faults(),
        .workspace = scratch.router,
        .stream = stream,
    });
  }
  if (batch.router_logits.defined()) copy_if_elsewhere(kept.products, batch.router_logits, stream);
  copy_if_elsewhere(record.ids, routing.ids, stream);
  copy_if_elsewhere(record.weights, routing.weights, stream);
  return routing;
}

void MoeBlock::route(const LayerBatch& batch, Workspace workspace, Stream stream) const {
  const CallChecks checks(batch.input, state.device(), hidden(), config.experts);
  check_routing(batch, checks);
  if (!given(batch.record)) fail(ErrorCode::kInvalidArgument, "record: route needs its ids or its weights to fill");
  if (checks.tokens() == 0) return;
  for_each_chunk(batch, workspace, stream, Reach::kRouter,
                 [&](Chunk /*chunk*/, const LayerBatch& piece, const Scratch& scratch) {
                   check_ids(piece);
                   find_routing(piece, scratch, {}, stream);
                 });
}

void MoeBlock::forward(const LayerBatch& batch, Workspace workspace, Stream stream, const Kept& kept) const {
  if (batch.input.shape[0] == 0) return;
  for_each_chunk(batch, workspace, stream, Reach::kExperts,
                 [&](Chunk chunk, const LayerBatch& piece, const Scratch& scratch) {
                   const Kept its_part = kept.of(chunk);
                   chain.run(routed_batch(piece, scratch, stream, its_part), scratch.chain, stream, its_part.chain);
                 });
}

Batch MoeBlock::routed_batch(const LayerBatch& batch, const Scratch& scratch, Stream stream, const Kept& kept) const {
  check_ids(batch);
  const TensorView& shared_weights = kept.defined() ? kept.shared_weights : scratch.shared_weights;
  const bool empty = batch.input.shape[0] == 0;
  return {.input = batch.input,
          .routing = empty ? scratch.routing : find_routing(batch, scratch, shared_weights, stream, kept),
          .adapters = batch.adapters,
          .output = batch.output,
          .expert_map = expert_map_,
          .shared_weights = shared_weights};
}

}  // namespace moiety
