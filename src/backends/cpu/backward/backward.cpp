// Runs the backward passes of the routed and the shared experts over a batch, and sums the input's gradient.
#include "backends/cpu/backward/backward.hpp"

#include <array>
#include <optional>
#include <vector>

#include "backends/cpu/backward/set_backward.hpp"

namespace moiety::cpu {
namespace {

BaseWeights base_of(const Weights& weights) {
  if (!weights.defined()) return {};
  const QuantizedWeights* quantized = weights.quantized();
  return {weights.inputs(), weights.outputs(), quantized != nullptr ? TensorView() : weights.plain(), quantized};
}

BackwardSet backward_set_of(const ExpertSet& set, const ExpertsConfig& config, const BackwardKernels& kernels) {
  return {.kernels = kernels,
          .multiplier = set.multiplier,
          .dtype = set.source.dtype(),
          .gate = base_of(set.gate),
          .up = base_of(set.up),
          .down = base_of(set.down),
          .down_bias = set.down.bias(),
          .config = set.shared ? ExpertsConfig{.top_k = 1, .activation = config.activation} : config,
          .shared = set.shared,
          .experts = static_cast<int>(set.source.experts()),
          .max_rank = set.max_rank,
          .threads = set.threads};
}

// A long batch runs in chunks, which bounds the workspace. Each stages the weights and adds to the adapters' gradients
// again, so a chunk has many pairs for each expert.
std::int64_t backward_chunk_tokens(const BackwardSet& set) {
  constexpr std::int64_t kShortest = 2048;
  return std::max<std::int64_t>(kShortest, set.experts * (kBlockTokens / 2) / set.config.top_k);
}

class CpuBackward final : public Differentiable {
 public:
  /// One set or two, the routed experts first.
  explicit CpuBackward(std::vector<BackwardSet> sets)
      : sets_(std::move(sets)), chunk_tokens_(backward_chunk_tokens(sets_.front())) {}

  std::size_t backward_workspace_bytes(std::int64_t tokens) const override {
    Arena arena;
    for (const BackwardSet& set : sets_) SetBackward(set, arena, {0, std::min(tokens, chunk_tokens_)});
    return arena.used();
  }

  void backward(const BackwardCall& call) const override {
    const std::int64_t total = call.batch.input.shape[0];
    const std::int64_t length = ceil_div(total, ceil_div(total, chunk_tokens_));
    for (std::int64_t first = 0; first < total; first += length) {
      const Tokens tokens{first, std::min(total - first, length)};
      Arena arena(call.workspace.data);
      Passes passes;
      for (std::size_t i = 0; i < sets_.size(); ++i) {
        passes[i].emplace(sets_[i], arena, tokens).run(call, call.accumulates || first > 0);
      }
      parallel_for(sets_.front().threads, call.input_gradient.defined() ? tokens.count : 0,
                   [&](std::int64_t row) { sum_input_gradient(call, passes, row, first + row); });
    }
  }

 private:
  using Passes = std::array<std::optional<SetBackward>, 2>;

  // `row` is the token's place in the chunk.
  static void sum_input_gradient(const BackwardCall& call, const Passes& passes, std::int64_t row, std::int64_t token) {
    const Row result(call.input_gradient, token);
    for (std::int64_t column = 0; column < result.size(); column += kPanelWidth) {
      Sums sums{};
      for (const auto& pass : passes) {
        if (pass) pass->add_input_gradient(row, column, sums);
      }
      if (call.fused.addend.defined()) add(sums, Row(call.fused.addend, token).read(column));
      result.write(column, sums);
    }
  }

  std::vector<BackwardSet> sets_;
  std::int64_t chunk_tokens_;
};

}  // namespace

std::unique_ptr<Differentiable> make_backward(const ExpertsConfig& config, const ExpertSet* routed,
                                              const ExpertSet* shared, const BackwardKernels& kernels) {
  std::vector<BackwardSet> sets;
  for (const ExpertSet* set : {routed, shared}) {
    if (set != nullptr) sets.push_back(backward_set_of(*set, config, kernels));
  }
  return std::make_unique<CpuBackward>(std::move(sets));
}

// A router multiplies in f32, and an update alone as its forward does.
std::unique_ptr<Differentiable> make_backward(const DenseProblem& problem, const Isa& isa) {
  const bool has_weight = problem.weight.defined();
  const BackwardSet set{.kernels = *isa.backward,
                        .multiplier = (has_weight ? exact_multiplier : fastest_multiplier)(*isa.kernels, problem.dtype),
                        .dtype = problem.dtype,
                        .down = {problem.in, problem.out, has_weight ? problem.weight.repeat(0) : TensorView()},
                        .config = {.top_k = 1},
                        .max_rank = problem.max_rank,
                        .threads = problem.threads};
  return std::make_unique<CpuBackward>(std::vector{set});
}

}  // namespace moiety::cpu
