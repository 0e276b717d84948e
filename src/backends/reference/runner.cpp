#include <algorithm>

#include "backends/reference/activation.hpp"
#include "backends/reference/linear.hpp"
#include "backends/reference/reference.hpp"
#include "core/arena.hpp"

namespace moiety::reference {
namespace {

// One row for each pair of a token and one of its experts.
struct Rows {
  double* values = nullptr;
  float* for_hooks = nullptr;
  std::int64_t size = 0;

  Rows() = default;
  Rows(Arena& arena, std::int64_t pairs, std::int64_t row_size, bool hooked)
      : values(arena.take<double>(pairs * row_size)),
        for_hooks(arena.take<float>(hooked ? pairs * row_size : 0)),
        size(row_size) {}

  double* operator[](std::int64_t pair) const { return values + pair * size; }
};

// The routed experts or the shared one, over a run of tokens.
class Pass {
 public:
  Pass(const Problem& problem, bool shared, std::int64_t tokens, Arena& arena)
      : problem_(problem),
        weights_(shared ? problem.shared : problem.routed),
        shared_(shared),
        choices_(!weights_.defined() ? 0
                 : shared            ? 1
                                     : problem.config.top_k) {
    const std::int64_t pairs = tokens * choices_;
    const bool linear = !weights_.up.weight.defined();
    input_ = Rows(arena, pairs, linear ? weights_.width() : weights_.hidden(), false);
    gate_up_ = Rows(arena, pairs, (weights_.gated() ? 2 : 1) * weights_.width(), problem.hooked);
    activated_ = Rows(arena, pairs, weights_.width(), problem.hooked);
    down_ = Rows(arena, pairs, weights_.hidden(), problem.hooked);
  }

  void run(const Call& call, std::int64_t first_token, std::int64_t tokens) {
    if (choices_ == 0) return;
    call_ = &call;
    first_token_ = first_token;
    tokens_ = tokens;
    const ExpertFactors& factors = shared_ ? call.fused.shared : call.fused.routed;
    const std::int64_t width = weights_.width();
    const bool linear = !weights_.up.weight.defined();
    const Rows& down_input = linear ? input_ : activated_;

    for_each_pair([&](const Pair& pair) {
      const Row x = row_of(call.batch.input, pair.token);
      const double weight = weights_input() ? routing_weight(pair.token, pair.choice) : 1;
      for (std::int64_t i = 0; i < input_.size; ++i) input_[pair.row][i] = weight * x[i];
    });
    if (!linear) {
      for_each_pair([&](const Pair& pair) {
        double* gate = gate_up_[pair.row];
        if (weights_.gated()) project(weights_.gate, factors.gate, pair, input_[pair.row], gate);
        project(weights_.up, factors.up, pair, input_[pair.row], weights_.gated() ? gate + width : gate);
      });
      if (call.hooks.after_gate_up) call_hook(call.hooks.after_gate_up, call.batch.input, gate_up_);
      const TensorView& kept = shared_ ? call.fused.shared_preactivations : call.fused.routed_preactivations;
      if (kept.defined()) keep_preactivations(kept);
      for_each_pair([&](const Pair& pair) {
        const Activation& activation = problem_.config.activation;
        const double* values = gate_up_[pair.row];
        for (std::int64_t i = 0; i < width; ++i) {
          activated_[pair.row][i] =
              weights_.gated() ? activate(activation, values[i], values[width + i]) : activate(activation, values[i]);
        }
      });
    }
    for_each_pair(
        [&](const Pair& pair) { project(weights_.down, factors.down, pair, down_input[pair.row], down_[pair.row]); });
    if (call.hooks.after_down) {
      call_hook(call.hooks.after_down, linear ? call.batch.input.repeat(1) : as_f32(activated_), down_);
    }
  }

  int choices() const { return choices_; }

  int expert_of(std::int64_t token, int choice) const {
    return shared_ ? 0 : ExpertLookup(call_->batch, weights_.experts()).expert_of(token, choice);
  }

  /// What one expert adds to one element of a token's output.
  double term(std::int64_t token, int choice, std::int64_t column) const {
    if (expert_of(token, choice) < 0) return 0;
    const double value = down_[(token - first_token_) * choices_ + choice][column];
    const double weight = weights_input() ? 1 : routing_weight(token, choice);
    return (shared_ ? 1 : problem_.config.routed_scaling_factor) * weight * value;
  }

 private:
  struct Pair {
    std::int64_t row;
    std::int64_t token;
    int choice;
    int expert;
  };

  bool weights_input() const { return !shared_ && problem_.config.weight_on_input; }

  double routing_weight(std::int64_t token, int choice) const {
    const Strided weights(shared_ ? call_->batch.shared_weights : call_->batch.routing.weights);
    return weights ? weights.value(token, choice) : 1;
  }

  template <class Body>
  void for_each_pair(Body body) const {
    for_each_index(tokens_ * choices_, problem_.threads, [&](std::int64_t row) {
      const std::int64_t token = first_token_ + row / choices_;
      const int choice = static_cast<int>(row % choices_);
      const int expert = expert_of(token, choice);
      if (expert >= 0) body(Pair{row, token, choice, expert});
    });
  }

  void project(const Projection& projection, const Factors* factors, const Pair& pair, const double* x,
               double* y) const {
    const LoraTerm term(factors, weights_.dtype(), call_->fused.slots, pair.token, pair.expert, x, projection.in());
    multiply(projection, pair.expert, term, x, y);
  }

  void keep_preactivations(const TensorView& kept) const {
    for_each_pair([&](const Pair& pair) {
      const Strided matrices(kept.select(0, pair.token).select(0, pair.choice));
      for (std::int64_t i = 0; i < gate_up_.size; ++i) {
        matrices.set_value(i / weights_.width(), i % weights_.width(), static_cast<float>(gate_up_[pair.row][i]));
      }
    });
  }

  TensorView as_f32(const Rows& rows) const {
    for_each_pair(
        [&](const Pair& pair) { std::copy_n(rows[pair.row], rows.size, rows.for_hooks + pair.row * rows.size); });
    return TensorView::contiguous(rows.for_hooks, DType::kF32, problem_.device, {tokens_, choices_, rows.size});
  }

  void call_hook(const std::function<void(const HookCall&)>& hook, const TensorView& input, const Rows& rows) const {
    hook({.batch = call_->batch, .shared = shared_, .input = input, .values = as_f32(rows), .stream = call_->stream});
    for_each_pair(
        [&](const Pair& pair) { std::copy_n(rows.for_hooks + pair.row * rows.size, rows.size, rows[pair.row]); });
  }

  const Problem& problem_;
  const ExpertWeights& weights_;
  bool shared_;
  int choices_;
  Rows input_;
  Rows gate_up_;
  Rows activated_;
  Rows down_;
  const Call* call_ = nullptr;
  std::int64_t first_token_ = 0;
  std::int64_t tokens_ = 0;
};

class ReferenceRunner final : public Runner, public Differentiable {
 public:
  explicit ReferenceRunner(const Problem& problem) : problem_(problem), backward_(make_backward(problem)) {}

  std::size_t workspace_bytes(std::int64_t tokens) const override {
    Arena arena;
    for (const bool shared : {false, true}) Pass(problem_, shared, tokens_at_once(tokens), arena);
    return arena.used();
  }

  void run(const Call& call) const override {
    const std::int64_t tokens = call.batch.input.shape[0];
    const std::int64_t step = tokens_at_once(tokens);
    Arena arena(call.workspace.data);
    Pass routed(problem_, false, step, arena);
    Pass shared(problem_, true, step, arena);
    for (std::int64_t first = 0; first < tokens; first += step) {
      const std::int64_t count = std::min(step, tokens - first);
      routed.run(call, first, count);
      shared.run(call, first, count);
      for_each_index(count, problem_.threads, [&](std::int64_t i) { write_output(call, routed, shared, first + i); });
    }
  }

  std::size_t backward_workspace_bytes(std::int64_t tokens) const override {
    return backward_->backward_workspace_bytes(tokens);
  }
  void backward(const BackwardCall& call) const override { backward_->backward(call); }

 private:
  // Hooks see the whole batch. Without them, short runs of tokens keep the workspace small.
  std::int64_t tokens_at_once(std::int64_t tokens) const {
    return problem_.hooked ? tokens : std::min<std::int64_t>(tokens, 32);
  }

  void write_output(const Call& call, const Pass& routed, const Pass& shared, std::int64_t token) const {
    if (call.fused.masked && routed.expert_of(token, 0) < 0) return;
    const TensorView& output = call.batch.output;
    for (std::int64_t column = 0; column < output.shape[output.ndim - 1]; ++column) {
      if (problem_.config.no_combine) {
        const Strided terms(output.select(0, token));
        for (int choice = 0; choice < routed.choices(); ++choice) {
          terms.set_value(choice, column, static_cast<float>(routed.term(token, choice, column)));
        }
        continue;
      }
      double sum = 0;
      for (int choice = 0; choice < routed.choices(); ++choice) sum += routed.term(token, choice, column);
      if (shared.choices() > 0) sum += shared.term(token, 0, column);
      if (call.fused.addend.defined()) sum += row_of(call.fused.addend, token)[column];
      Strided(output).set_value(token, column, static_cast<float>(sum));
    }
  }

  Problem problem_;
  std::unique_ptr<Differentiable> backward_;
};

}  // namespace

std::unique_ptr<Runner> make_runner(const Problem& problem) { return std::make_unique<ReferenceRunner>(problem); }

}  // namespace moiety::reference
