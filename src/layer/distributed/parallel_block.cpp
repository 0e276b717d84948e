#include "layer/distributed/parallel_block.hpp"

#include <algorithm>
#include <random>
#include <utility>

#include "core/fingerprint.hpp"
#include "core/text.hpp"
#include "core/upload.hpp"
#include "moiety/detail/fields.hpp"
#include "parallel/agreement/handshake.hpp"
#include "parallel/dispatch/dispatchers.hpp"
#include "parallel/dispatch/registry.hpp"

namespace moiety {
namespace {

// A line of a claim for each field that the ranks must agree on.
template <class Struct>
std::string agreed_fields(Struct fields) {
  std::string lines;
  detail::for_each_field(fields, [&]<class T, class Rule>(std::string_view name, const T& value, Rule /*rule*/) {
    if constexpr (std::is_same_v<Rule, detail::Agreed> && std::is_enum_v<T>) {
      lines += text("{}: {}\n", name, detail::enum_name(value));
    } else if constexpr (std::is_same_v<Rule, detail::Agreed>) {
      lines += text("{}: {}\n", name, value);
    }
  });
  return lines;
}

}  // namespace

LayerOptions with_part_of_rank(LayerOptions options, const Peers& peers, const Placement& placement) {
  const bool same_tokens = takes_same_tokens(options.parallel);
  // Ranks with the same tokens each hold a slice of the shared expert, and their sum is the whole. Ranks with tokens of
  // their own each hold all of it.
  const Shard shared = same_tokens ? Shard{peers.rank(), peers.size()} : Shard();
  if (!options.local_experts.empty() || options.shard != Shard() || options.shared_shard.value_or(shared) != shared ||
      options.adapter_group != nullptr) {
    fail(ErrorCode::kInvalidArgument,
         "local_experts, shard, shared_shard and adapter_group: with expert_group or tensor_group they follow from "
         "those; see placement and fully_sharded_adapters");
  }
  options.local_experts = placement.local_experts;
  options.shard = {peers.tensor_rank, peers.tensor_ranks};
  options.shared_shard = shared;
  if (options.parallel.fully_sharded_adapters) options.adapter_group = options.parallel.tensor_group;
  return options;
}

ParallelBlock::ParallelBlock(MoeBlock& block, const std::shared_ptr<Peers>& peers, const Placement& placement,
                             const LayerOptions& options, const std::string& source)
    : block(block),
      peers(peers),
      same_tokens(takes_same_tokens(options.parallel)),
      halves(options.parallel.overlap == Overlap::kTwoBatch ? 2 : 1),
      capacity(capacity_of(options.parallel)),
      assigns(options.parallel.dispatcher != "standard" || placement.replicates() || halves > 1 ||
              has_fused_dispatch("standard", block.chain.backend().name)),
      is_builtin_(is_builtin(options.parallel.dispatcher)),
      replica_starts_(upload(placement.replica_starts, block.state.device())),
      owners_(upload(placement.owners, block.state.device())),
      expert_map_(upload(placement.expert_map, block.state.device())),
      problem_{.group = options.parallel.expert_group,
               .options = options.parallel,
               .config = block.config.experts,
               .hidden = same_tokens ? block.hidden() : block.weights.routed.hidden(),
               .dtype = block.weights.routed.dtype(),
               .owners = owners_,
               .expert_map = expert_map_,
               .local_experts = static_cast<int>(block.weights.routed.experts()),
               .threads = block.state.threads,
               .faults = block.state.faults()->first_word()} {
  if (peers->device() != block.state.device()) {
    fail(ErrorCode::kInvalidArgument, "device: the layer is on {}, and its communicators on {}",
         block.state.device().name(), peers->device().name());
  }
  if (problem_.config.no_combine && (!same_tokens || options.parallel.reduction == Reduction::kReduceScatter)) {
    fail(ErrorCode::kUnsupported, "no_combine: it needs the dispatcher 'standard', without a reduce-scatter");
  }
  Claim claim = describe(options, placement);
  peers->layout = fingerprint_of(claim.everywhere);
  claim.everywhere += text("checkpoint and layer: router's fingerprint {:x}\n",
                           fingerprint_of(block.weights.router.weight, block.state.threads));
  claim.everywhere += source;
  problem_.fingerprint = static_cast<std::uint32_t>(fingerprint_of(claim.everywhere));
  problem_.options.capacity = ceil_div(capacity, halves);
  dispatcher_ = make_dispatcher(problem_, block.chain.backend().name);
  workspace_bytes(1);  // throws if the capacity or the cap is impossible
  std::unique_ptr<Holdings>& holdings = block.state.pool.holdings;
  holdings = std::make_unique<Holdings>(block.state.pool, peers, block.weights, placement, same_tokens);
  claim.state = holdings->state();
  peers->agree(Step::kMaking, claim, {});
  peers->layer = compare_expert_groups();
}

// Every rank checks every expert group, and not only its own, so that either all of them throw or none does.
Fingerprint ParallelBlock::compare_expert_groups() const {
  struct Member {
    std::int64_t tensor_rank;
    std::int64_t width;
    std::uint64_t nonce;
  };
  std::random_device random;
  const Member own{peers->tensor_rank, block.weights.routed.width(), mix(random(), random())};
  const std::vector<Member> members = peers->gather<Member>({&own, 1});
  Fingerprint layer = 0;
  for (int place = 0; place < peers->size(); ++place) {
    const int tensor_rank = place / peers->expert_ranks;
    const Member& member = members[place];
    const Member& first = members[place - place % peers->expert_ranks];
    const auto require = [&](const char* name, std::int64_t expected, std::int64_t found) {
      if (found == expected) return;
      throw SharedError(ErrorCode::kInvalidArgument,
                        text("the ranks differ: one of an expert_group has '{0}: {1}', and another has '{0}: {2}'",
                             name, expected, found));
    };
    require("rank in tensor_group", tensor_rank, member.tensor_rank);
    require("width", first.width, member.width);
    layer += member.nonce;
  }
  return layer;
}

Claim ParallelBlock::describe(LayerOptions options, const Placement& placement) const {
  options.parallel.capacity = capacity;  // so that its default equals the same number given outright
  const LayerWeights& weights = block.weights;
  Claim claim;
  const auto add = [&](const char* name, const auto& value) { claim.everywhere += text("{}: {}\n", name, value); };
  add("version", MOIETY_VERSION);
  add("device", block.state.on_host() ? "cpu" : "cuda");
  add("ranks", text("{} expert by {} tensor", peers->expert_ranks, peers->tensor_ranks));
  claim.everywhere += agreed_fields(options);
  add("fused dispatch", has_fused_dispatch(options.parallel.dispatcher, block.chain.backend().name));
  add("experts", weights.router.weight.shape[0]);
  add("hidden size", text("{}, in the experts {}", block.hidden(), weights.routed.hidden()));
  add("shared expert", weights.shared.defined());
  add("dtype", name_of(problem_.dtype));
  add("weight format", name_of(weights.routed.down.quantization.format));
  claim.everywhere += agreed_fields(block.config);
  add("placement", text("hash {:x}", placement.hash));
  claim.in_tensor_group = text("rank in expert_group: {}\n", peers->expert_rank);
  return claim;
}

ParallelBlock::Scratch ParallelBlock::take_scratch(const Allocate& allocate, std::int64_t tokens) const {
  Arena counting;
  block.take_scratch(counting, tokens);
  Arena arena(allocate(counting.used()));
  Scratch scratch{block.take_scratch(arena, tokens)};
  if (!assigns) return scratch;
  scratch.ids = take<std::int32_t>(allocate, tokens * problem_.config.top_k);
  scratch.adapter_ids = take<std::int32_t>(allocate, tokens);
  scratch.bad_tokens = take<std::int32_t>(allocate, tokens);
  return scratch;
}

DispatchNeeds ParallelBlock::needs(std::int64_t tokens) const {
  DispatchNeeds needs = dispatcher_->needs(ceil_div(tokens, halves));
  needs.workspace_bytes =
      halves * round_up(needs.workspace_bytes, Arena::kAlignment) + Handshake::bytes(peers->largest_group());
  take_scratch(counter_of(needs.workspace_bytes), tokens);
  return needs;
}

std::size_t ParallelBlock::runner_bytes(std::int64_t tokens, const DispatchNeeds& needs) const {
  const std::int64_t own_rows = std::max<std::int64_t>(tokens, 1);
  const std::int64_t routed_rows = same_tokens ? own_rows : std::max<std::int64_t>(needs.rows, 1);
  const BatchForm routed_form{.slabs = !same_tokens && needs.slabs};
  return round_up(block.chain.runner_bytes(own_rows, routed_rows, routed_form, needs.workspace_bytes),
                  Arena::kAlignment);
}

std::size_t ParallelBlock::workspace_bytes(std::int64_t tokens) const {
  check_tokens(tokens, problem_.config.top_k);
  const DispatchNeeds planned = needs(tokens);
  return with_room_to_align(planned.workspace_bytes + runner_bytes(tokens, planned));
}

void ParallelBlock::check(const LayerBatch& batch, bool captured) const {
  if (problem_.options.reduction == Reduction::kReduceScatter) {
    check_scatter(batch);
  } else {
    block.check_forward(batch);
  }
  if (!same_tokens && batch.adapters.ranks.defined()) {
    fail(ErrorCode::kUnsupported, "adapter_ranks: they do not travel with the tokens; use the dispatcher 'standard'");
  }
  const std::string& name = problem_.options.dispatcher;
  const std::int64_t most = dispatcher_->most_tokens(captured);
  if (captured && most == 0) {
    fail(ErrorCode::kUnsupported,
         "dispatcher: '{}' waits for the host, which a CUDA graph's capture forbids; use 'low_latency', or a capacity",
         name);
  }
  const std::int64_t limit =
      most == problem_.options.capacity ? capacity : std::min(most, Dispatcher::kAnyTokens / 2) * halves;
  if (batch.input.shape[0] > limit) {
    fail(ErrorCode::kInvalidArgument, "input: its {} tokens exceed the capacity of '{}', {}", batch.input.shape[0],
         name, limit);
  }
}

void ParallelBlock::check_scatter(const LayerBatch& batch) const {
  const CallChecks checks(batch.input, block.state.device(), block.hidden(), problem_.config);
  block.check_routing(batch, checks);
  const std::span counts = batch.token_counts;
  if (std::ssize(counts) != peers->size()) {
    fail(ErrorCode::kInvalidArgument, "token_counts: expected one for each of {} ranks, got {}", peers->size(),
         counts.size());
  }
  for (const std::int64_t count : counts) check_range("token_counts", count, 0, checks.tokens());
  if (sum_of(counts) != checks.tokens()) {
    fail(ErrorCode::kInvalidArgument, "token_counts: they add up to {}, and the input has {} tokens", sum_of(counts),
         checks.tokens());
  }
  check_writable("output", batch.output, Holds::kFloats, batch.input.device, {counts[peers->rank()], block.hidden()});
}

void ParallelBlock::check_delivered(const Batch& batch) const {
  const LayerState& state = block.state;
  const CallChecks checks(batch.input, state.device(), problem_.hidden, problem_.config);
  checks.output(batch.output);
  checks.adapters(batch.adapters);
  check_optional("shared_weights", batch.shared_weights, Holds::kFloats, state.device(), {checks.tokens()});
  batch.slab_counts.defined() ? checks.slabs(batch, problem_.local_experts) : checks.routing("routing", batch.routing);
  if (!state.on_host()) return;
  const ExpertLookup experts(batch, problem_.local_experts);
  check_expert_ids("routing", experts, problem_.config.top_k);
  check_adapter_ids(state.pool.lookup(batch), checks.tokens(), experts);
}

void ParallelBlock::assign(Batch& batch, const Scratch& scratch, Stream stream) const {
  const std::int64_t tokens = batch.input.shape[0];
  run_kernel(Assignment{.experts = ExpertLookup({.routing = batch.routing}, block.experts()),
                        .weights = Strided(batch.routing.weights),
                        .slots = block.state.pool.lookup(batch),
                        .replica_starts = static_cast<const std::int32_t*>(replica_starts_.view().data),
                        .by_place = same_tokens,
                        .tokens = static_cast<int>(tokens),
                        .top_k = problem_.config.top_k,
                        .to_ids = scratch.ids,
                        .to_adapter_ids = scratch.adapter_ids,
                        .bad_tokens = scratch.bad_tokens,
                        .faults = block.state.faults()},
             launch_of(problem_, stream));
  const Device device = device_of(problem_);
  batch.routing.ids = TensorView::contiguous(scratch.ids, DType::kI32, device, {tokens, problem_.config.top_k});
  // Whether other ranks' tokens have adapters is not known here.
  const bool may_have_adapters = block.state.pool.capacity() > 0;
  batch.adapters = {.ids = may_have_adapters
                               ? TensorView::contiguous(scratch.adapter_ids, DType::kI32, device, {tokens})
                               : TensorView(),
                    .ranks = batch.adapters.ranks};
}

}  // namespace moiety
