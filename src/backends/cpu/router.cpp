// The router's products, with their adapters. They see the input unrounded: a rounding could change a token's experts.
#include "backends/cpu/router.hpp"

#include "backends/cpu/isa.hpp"
#include "backends/cpu/lora.hpp"
#include "backends/cpu/plan.hpp"
#include "backends/cpu/weights.hpp"
#include "backends/reference/select_experts.hpp"

namespace moiety::cpu {
namespace {

constexpr std::int64_t kChunkTokens = 1024;  // bounds the workspace
constexpr int kTaskTokens = 24;

// W x for a chunk of tokens. The router may not keep a copy of W, so one with strided rows is gathered at each call.
class Logits {
 public:
  Logits(const TensorView& weight, const Kernels& kernels, Arena& arena, std::int64_t tokens) {
    if (!weight.defined()) return;
    source_ = weight_ = weight.repeat(0);
    multiplier_ = &exact_multiplier(kernels, weight.dtype);
    values_ = take_tensor(arena, DType::kF32, {tokens, weight.shape[0]});
    if (!has_contiguous_rows(source_))
      weight_ = take_tensor(arena, weight.dtype, {1, weight.shape[0], weight.shape[1]});
  }

  void multiply(const Operands& inputs, int threads) const {
    if (weight_.data != source_.data) copy_weights(weight_, source_, threads);
    const Matrix matrix = matrix_of(weight_, 0);
    const std::int64_t tokens = values_.shape[0];
    const std::int64_t panels = ceil_div(matrix.rows, kPanelWidth);
    parallel_for(threads, ceil_div(tokens, kTaskTokens) * panels, [&](std::int64_t task) {
      const std::int64_t first = task / panels * kTaskTokens;
      const std::int64_t column = task % panels * kPanelWidth;
      const int count = static_cast<int>(std::min<std::int64_t>(kTaskTokens, tokens - first));
      const std::byte* operands[kTaskTokens];
      Sums sums[kTaskTokens] = {};
      for (int i = 0; i < count; ++i) operands[i] = inputs[first + i];
      multiplier_->multiply(matrix.panel(column), {operands, count}, sums);
      for (int i = 0; i < count; ++i) Row(values_, first + i).write(column, sums[i]);
    });
  }

  /// [tokens, W's rows], f32
  const TensorView& values() const { return values_; }

 private:
  const Multiplier* multiplier_ = nullptr;
  TensorView source_;
  TensorView weight_;
  TensorView values_;
};

class CpuRouter final : public Router {
 public:
  CpuRouter(const RouterProblem& problem, const Kernels& kernels) : problem_(problem), kernels_(kernels) {}

  std::size_t workspace_bytes(std::int64_t tokens) const override {
    Arena arena;
    take_chunk(arena, std::min(tokens, kChunkTokens));
    return arena.used();
  }

  void route(const RouterCall& call) const override {
    const std::int64_t total = call.input.shape[0];
    for (std::int64_t first = 0; first < total; first += kChunkTokens) {
      route_chunk(call, {first, std::min(total - first, kChunkTokens)});
    }
  }

 private:
  struct Chunk {
    Operands inputs;  // f32, so they suit weights of any type
    Logits experts;
    Logits shared_gate;
  };

  Chunk take_chunk(Arena& arena, std::int64_t tokens) const {
    const RouterWeights& weights = problem_.weights;
    return {{arena, kernels_.f32, tokens, weights.weight.shape[1]},
            {weights.weight, kernels_, arena, tokens},
            {weights.shared_gate, kernels_, arena, tokens}};
  }

  void route_chunk(const RouterCall& call, Tokens tokens) const {
    Arena arena(call.workspace.data);
    const Chunk chunk = take_chunk(arena, tokens.count);
    const bool routes = call.routing.ids.defined();
    const bool needs_logits = routes && !call.logits.defined();
    const bool gates = call.shared_weights.defined();
    if (needs_logits || gates) {
      parallel_for(problem_.threads, tokens.count, [&](std::int64_t row) {
        chunk.inputs.set(row, {call.input, tokens.first + row});
      });
    }
    if (needs_logits) chunk.experts.multiply(chunk.inputs, problem_.threads);
    if (gates) chunk.shared_gate.multiply(chunk.inputs, problem_.threads);

    parallel_for(problem_.threads, tokens.count, [&](std::int64_t row) {
      const std::int64_t token = tokens.first + row;
      const auto adapt = [&](const Logits& logits, const Factors* factors) {
        const LowRank update(factors, problem_.adapter_dtype, call.slots, call.slots.slot_of(token), 0);
        add_low_rank(exact_multiplier(kernels_, problem_.adapter_dtype), update, {call.input, token}, 1,
                     {logits.values(), row});
        return Strided(logits.values());
      };
      if (routes) {
        const Strided logits = needs_logits ? adapt(chunk.experts, call.router_factors) : Strided(call.logits);
        const auto logit = [&](int expert) { return logits.value(needs_logits ? row : token, expert); };
        reference::select_experts(problem_, logit, call, token);
      }
      if (gates) {
        const float logit = adapt(chunk.shared_gate, call.shared_gate_factors).value(row);
        Strided(call.shared_weights).set_value(token, 0, static_cast<float>(reference::sigmoid(logit)));
      }
    });
  }

  RouterProblem problem_;
  const Kernels& kernels_;
};

}  // namespace

std::unique_ptr<Router> make_router(const RouterProblem& problem, const Kernels& kernels) {
  return std::make_unique<CpuRouter>(problem, kernels);
}

}  // namespace moiety::cpu
