#include "layer/sharded_runner.hpp"

#include <utility>

#include "core/arena.hpp"
#include "moiety/communicator.hpp"

namespace moiety {
namespace {

class ShardedRunner final : public Runner {
 public:
  ShardedRunner(std::unique_ptr<Runner> runner, const Problem& problem, const Context& context, AddLora add_lora)
      : runner_(std::move(runner)),
        context_(context),
        add_lora_(std::move(add_lora)),
        config_(problem.config),
        first_(problem.routed.gated() ? Target::kGate : Target::kUp),
        ranks_(context.pool.rules().max_rank) {}

  std::size_t workspace_bytes(std::int64_t tokens) const override {
    return shrunk_bytes(tokens) + runner_->workspace_bytes(tokens);
  }

  void run(const Call& call) const override {
    // A batch without adapters has hooks too, since a runner may round differently without them. Each captures two
    // pointers, which a std::function holds without allocating.
    const Hooks hooks{
        .after_gate_up =
            [this, &call](const HookCall& hook) {
              if (is_adapted(hook)) add_gate_up(hook, call.workspace.data);
              if (call.hooks.after_gate_up) call.hooks.after_gate_up(hook);
            },
        .after_down =
            [this, &call](const HookCall& hook) {
              if (is_adapted(hook)) add_down(hook, call.workspace.data);
              if (call.hooks.after_down) call.hooks.after_down(hook);
            },
    };
    const std::size_t used = shrunk_bytes(call.batch.input.shape[0]);
    const Workspace rest{static_cast<std::byte*>(call.workspace.data) + used, call.workspace.bytes - used};
    runner_->run({.batch = call.batch, .hooks = hooks, .workspace = rest, .stream = call.stream, .fused = call.fused});
  }

  std::size_t copied_bytes() const override { return runner_->copied_bytes(); }
  void weights_changed(Stream stream) override { runner_->weights_changed(stream); }
  bool release_quantized_weights() override { return runner_->release_quantized_weights(); }

 private:
  bool is_adapted(const HookCall& hook) const { return !hook.shared && context_.pool.lookup(hook.batch).any(); }
  int matrices() const { return first_ == Target::kGate ? 2 : 1; }

  std::size_t shrunk_bytes(std::int64_t tokens) const {
    Arena arena;
    arena.take<float>(matrices() * tokens * config_.top_k * ranks_);
    return arena.used();
  }

  // [count, T, k, max_rank]. Its size depends on no adapter, so a captured graph survives a swap.
  TensorView zeros(const HookCall& hook, void* memory, int count) const {
    const TensorView shrunk = TensorView::contiguous(memory, DType::kF32, context_.device(),
                                                     {count, hook.values.shape[0], config_.top_k, ranks_});
    runtime_of(context_.device()).fill(memory, 0, shrunk.elements() * sizeof(float), hook.stream);
    return shrunk;
  }

  // Each rank fills its own ranks, so the sum gathers them.
  void add_gate_up(const HookCall& hook, void* memory) const {
    const TensorView shrunk = zeros(hook, memory, matrices());
    const TensorView input = hook.input.repeat(1, config_.top_k);
    const auto halves = [&](int matrix) { return context_.pool.halves(matrix == 0 ? first_ : Target::kUp); };
    for (int matrix = 0; matrix < matrices(); ++matrix) {
      add_lora_(hook, halves(matrix).shrink, input, shrunk.select(0, matrix), config_.weight_on_input);
    }
    context_.adapter_group->all_reduce(shrunk, hook.stream);
    const TensorView values = hook.values.split(2, matrices());
    for (int matrix = 0; matrix < matrices(); ++matrix) {
      add_lora_(hook, halves(matrix).expand, shrunk.select(0, matrix), values.select(2, matrix), false);
    }
  }

  // Each rank adds its own outputs only, so the sum of the ranks' outputs has every term once.
  void add_down(const HookCall& hook, void* memory) const {
    const TensorView shrunk = zeros(hook, memory, 1).select(0, 0);
    const auto [shrink, expand] = context_.pool.halves(Target::kDown);
    add_lora_(hook, shrink, hook.input, shrunk, false);
    context_.adapter_group->all_reduce(shrunk, hook.stream);
    const Range outputs = context_.pool.rules().sharding.of(hook.values.shape[2]);
    add_lora_(hook, expand, shrunk, hook.values.slice(2, outputs.begin, outputs.count), false);
  }

  std::unique_ptr<Runner> runner_;
  const Context& context_;
  AddLora add_lora_;
  ExpertsConfig config_;
  Target first_;
  std::int64_t ranks_;
};

}  // namespace

std::unique_ptr<Runner> with_sharded_adapters(std::unique_ptr<Runner> runner, const Problem& problem,
                                              const Context& context, AddLora add_lora) {
  return std::make_unique<ShardedRunner>(std::move(runner), problem, context, std::move(add_lora));
}

}  // namespace moiety
