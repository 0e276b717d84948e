#include "layer/compute/sharded_runner.hpp"

#include <utility>

#include "core/arena.hpp"
#include "core/group_state.hpp"
#include "core/text.hpp"
#include "moiety/communicator.hpp"
#include "parallel/agreement/handshake.hpp"

namespace moiety {
namespace {

// The handshake of a call whose processes have only an `adapter_group` in common. Where the transport makes the host
// wait anyway, this reads the verdict and throws. Otherwise the call goes ahead, and `spoil` marks a bad output.
void shake_hands(Handshake& handshake, Holdings& holdings, Header header, Stream stream,
                 const std::optional<BatchFingerprinting>& batch = {}) {
  const Peers& peers = holdings.peers();
  const bool reads = peers.synchronous() && !runtime_of(peers.device()).is_capturing(stream);
  header.flags = reads ? Header::kStops : Header::kCommitted;
  header[Topic::kStep] = static_cast<std::uint64_t>(Step::kWholeCall);
  header[Topic::kLayout] = peers.layout;
  header[Topic::kLayer] = peers.layer;
  holdings.call_announced = true;
  handshake.start(holdings.stamping(header), batch);
  handshake.finish();
  if (const Verdict verdict = reads ? handshake.read().verdict : Verdict(); verdict.differs()) {
    peers.raise(verdict, {}, stream);
  }
}

class ShardedRunner final : public Runner {
 public:
  ShardedRunner(std::unique_ptr<Runner> runner, const Problem& problem, const LayerState& state, AddLora add_lora)
      : runner_(std::move(runner)),
        state_(state),
        add_lora_(std::move(add_lora)),
        config_(problem.config),
        first_(problem.routed.gated() ? Target::kGate : Target::kUp),
        max_rank_(state.pool.rules().max_rank),
        has_shared_(problem.shared.defined()),
        local_experts_(problem.routed.experts()) {}

  std::size_t workspace_bytes(std::int64_t tokens) const override {
    return Handshake::bytes(state_.adapter_group->size()) + shrunk_bytes(tokens) + runner_->workspace_bytes(tokens);
  }

  void run(const Call& call) const override {
    Holdings& holdings = *state_.pool.holdings;
    if (holdings.changes_are_collective()) return run_agreed(call, 0);  // a layer with groups has compared the call
    const Peers::Turn turn(holdings.peers(), true);
    Arena arena(call.workspace.data);
    const auto allocate = [&](std::size_t bytes) { return arena.take<std::byte>(bytes); };
    Handshake handshake(holdings.peers(), allocate, call.stream, state_.threads);
    shake_hands(handshake, holdings, header_of(call.batch), call.stream, fingerprinting_of(call.batch));
    run_agreed(call, arena.used());
    handshake.spoil(call.batch.output);
  }

  std::size_t copied_bytes() const override { return runner_->copied_bytes(); }
  void weights_changed(Stream stream) override { runner_->weights_changed(stream); }
  bool release_quantized_weights() override { return runner_->release_quantized_weights(); }

 private:
  Header header_of(const Batch& batch) const {
    Header header;
    header[Topic::kTokens] = batch.input.shape[0];
    header[Topic::kHasAdapterIds] = state_.pool.lookup(batch).any() ? 1 : 0;
    return header;
  }

  BatchFingerprinting fingerprinting_of(const Batch& batch) const {
    return {.input = HashedValues(batch.input),
            .input_scales = HashedValues(batch.input_scales),
            .experts = ExpertLookup(batch, local_experts_),
            .weights = Strided(batch.routing.weights),
            .shared_weights = Strided(batch.shared_weights),
            .slots = state_.pool.lookup(batch),
            .tokens = static_cast<int>(batch.input.shape[0]),
            .top_k = config_.top_k,
            .skips_idle = !has_shared_};
  }

  // The first `taken` bytes of the workspace are in use.
  void run_agreed(const Call& call, std::size_t taken) const {
    const struct {
      const Hooks& hooks;
      void* shrunk;
    } own{call.hooks, static_cast<std::byte*>(call.workspace.data) + taken};
    // A batch without adapters gets hooks too. A runner may round differently without them, and a token's bits would
    // then depend on its batch. Each hook captures only two pointers, which a std::function holds without allocating.
    const Hooks hooks{
        .after_gate_up =
            [this, &own](const HookCall& hook) {
              if (is_adapted(hook)) add_gate_up(hook, own.shrunk);
              if (own.hooks.after_gate_up) own.hooks.after_gate_up(hook);
            },
        .after_down =
            [this, &own](const HookCall& hook) {
              if (is_adapted(hook)) add_down(hook, own.shrunk);
              if (own.hooks.after_down) own.hooks.after_down(hook);
            },
    };
    const std::size_t used = taken + shrunk_bytes(call.batch.input.shape[0]);
    const Workspace rest{static_cast<std::byte*>(call.workspace.data) + used, call.workspace.bytes - used};
    runner_->run({.batch = call.batch, .hooks = hooks, .workspace = rest, .stream = call.stream, .fused = call.fused});
  }

  bool is_adapted(const HookCall& hook) const { return !hook.shared && state_.pool.lookup(hook.batch).any(); }
  int matrices() const { return first_ == Target::kGate ? 2 : 1; }

  std::size_t shrunk_bytes(std::int64_t tokens) const {
    Arena arena;
    arena.take<float>(matrices() * tokens * config_.top_k * max_rank_);
    return arena.used();
  }

  // [count, T, k, max_rank]. Its size depends on no adapter, so a captured graph survives a swap.
  TensorView zeros(const HookCall& hook, void* memory, int count) const {
    const TensorView shrunk = TensorView::contiguous(memory, DType::kF32, state_.device(),
                                                     {count, hook.values.shape[0], config_.top_k, max_rank_});
    runtime_of(state_.device()).fill(memory, 0, shrunk.elements() * sizeof(float), hook.stream);
    return shrunk;
  }

  // Each process writes its slice of the LoRA rank into zeros, so the all-reduce acts as an all-gather.
  void add_gate_up(const HookCall& hook, void* memory) const {
    const TensorView shrunk = zeros(hook, memory, matrices());
    const TensorView input = hook.input.repeat(1, config_.top_k);
    const auto halves = [&](int matrix) { return state_.pool.halves(matrix == 0 ? first_ : Target::kUp); };
    for (int matrix = 0; matrix < matrices(); ++matrix) {
      add_lora_(hook, halves(matrix).shrink, input, shrunk.select(0, matrix), config_.weight_on_input);
    }
    state_.adapter_group->all_reduce(shrunk, hook.stream);
    const TensorView values = hook.values.split(2, matrices());
    for (int matrix = 0; matrix < matrices(); ++matrix) {
      add_lora_(hook, halves(matrix).expand, shrunk.select(0, matrix), values.select(2, matrix), false);
    }
  }

  // Each process has a slice of down's inputs, so the all-reduce completes the shrink. Each then expands into its own
  // slice of the outputs only. When the processes' outputs are summed later, every LoRA term is counted once.
  void add_down(const HookCall& hook, void* memory) const {
    const TensorView shrunk = zeros(hook, memory, 1).select(0, 0);
    const auto [shrink, expand] = state_.pool.halves(Target::kDown);
    add_lora_(hook, shrink, hook.input, shrunk, false);
    state_.adapter_group->all_reduce(shrunk, hook.stream);
    const Range outputs = state_.pool.rules().sharding.of(hook.values.shape[2]);
    add_lora_(hook, expand, shrunk, hook.values.slice(2, outputs.begin, outputs.count), false);
  }

  std::unique_ptr<Runner> runner_;
  const LayerState& state_;
  AddLora add_lora_;
  ExpertsConfig config_;
  Target first_;
  std::int64_t max_rank_;
  bool has_shared_;
  std::int64_t local_experts_;
};

}  // namespace

std::unique_ptr<Runner> with_sharded_adapters(std::unique_ptr<Runner> runner, const Problem& problem,
                                              const LayerState& state, AddLora add_lora) {
  return std::make_unique<ShardedRunner>(std::move(runner), problem, state, std::move(add_lora));
}

void join_adapter_group(LayerState& state, int top_k, Fingerprint checkpoint) {
  if (state.adapter_group == nullptr) return;
  const auto peers = std::make_shared<Peers>(ParallelOptions{.tensor_group = state.adapter_group});
  const bool gated = state.pool.table(Target::kGate) != nullptr;
  peers->layout = mix(mix(top_k, state.pool.rules().max_rank), gated ? 2 : 1);
  peers->layer = ++detail::GroupState::of(*state.adapter_group)->sliced_layers;
  state.pool.holdings = std::make_unique<Holdings>(state.pool, peers, checkpoint);
}

void forward_in_adapter_group(const LayerState& state, Stream stream, const std::function<void()>& forward) {
  Holdings& holdings = *state.pool.holdings;
  const Peers& peers = holdings.peers();
  state.forwards.refuse_reentry();
  const Peers::Turn turn(peers);
  peers.check();
  const bool captured = runtime_of(peers.device()).is_capturing(stream);
  const std::string earlier_fault = captured ? std::string() : state.take_earlier_fault();
  holdings.call_announced = false;
  try {
    forward();
    if (!holdings.call_announced && !captured) {
      CallMemory memory(peers.pool(), stream);
      Handshake handshake(peers, memory.allocator(), stream);
      shake_hands(handshake, holdings, {}, stream);
    }
  } catch (const SharedError&) {
    throw;
  } catch (const std::exception& error) {
    if (holdings.call_announced) {
      peers.abort(error.what());
    } else if (!captured) {
      peers.report(error.what(), stream);
    }
    throw;
  }
  if (!earlier_fault.empty()) fail(ErrorCode::kInvalidArgument, "{}. This call has run", earlier_fault);
}

}  // namespace moiety
