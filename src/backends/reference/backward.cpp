// The backward pass, in double precision. It computes the forward again, and reads the kept pre-activations only to see
// on which side of the activation's limit they fell: the derivative jumps there, so a rounding decides it.
#include <algorithm>
#include <optional>
#include <span>

#include "backends/reference/activation.hpp"
#include "backends/reference/linear.hpp"
#include "backends/reference/reference.hpp"

namespace moiety::reference {
namespace {

// A row of doubles for each pair.
struct PairRows {
  double* values = nullptr;
  std::int64_t size = 0;

  PairRows() = default;
  PairRows(Arena& arena, std::int64_t pairs, std::int64_t row_size)
      : values(arena.take<double>(pairs * row_size)), size(row_size) {}

  double* operator[](std::int64_t pair) const { return values + pair * size; }
};

struct Pair {
  std::int64_t row;
  std::int64_t token;
  int choice;
  int expert;
};

// y = W x + bias + scale * B A x for every pair, and its derivatives.
struct Product {
  const Projection* weights = nullptr;  // its `weight` has no address for an update alone
  DType dtype = DType::kBF16;           // of the factors
  PairRows x;
  PairRows y;
  PairRows y_gradient;
  PairRows shrunk;           // scale * A x
  PairRows shrunk_gradient;  // scale * B^T y_gradient
  const Factors* table = nullptr;

  Product() = default;
  Product(const Projection& projection, DType factor_dtype, PairRows input, Arena& arena, std::int64_t pairs,
          int max_rank)
      : weights(&projection),
        dtype(factor_dtype),
        x(input),
        y(arena, pairs, projection.out()),
        y_gradient(arena, pairs, projection.out()),
        shrunk(arena, pairs, max_rank),
        shrunk_gradient(arena, pairs, max_rank) {}

  bool has_weights() const { return weights->weight.data != nullptr; }

  void forward(const SlotLookup& slots, const Pair& pair) const {
    const LoraTerm term(table, dtype, slots, pair.token, pair.expert, x[pair.row], x.size);
    std::copy_n(term.shrunk(), term.factors().rank, shrunk[pair.row]);
    if (has_weights()) multiply(*weights, pair.expert, term, x[pair.row], y[pair.row]);
  }

  // x_gradient += W^T y_gradient + A^T shrunk_gradient
  void backward(const SlotLookup& slots, const Pair& pair, double* x_gradient) const {
    const double* gradient = y_gradient[pair.row];
    const WeightReader reader(*weights);
    for (std::int64_t row = 0; has_weights() && row < y.size; ++row) {
      for (std::int64_t i = 0; i < x.size; ++i) x_gradient[i] += gradient[row] * reader.value(pair.expert, row, i);
    }
    const int slot = table == nullptr ? kNone : slots.slot_of(pair.token);
    if (slot < 0) return;
    const Factors& factors = table[slot];
    for (std::int64_t rank = 0; rank < slots.rank_of(slot, factors.rank); ++rank) {
      const Row a{factors.a, dtype, pair.expert * factors.a_expert_stride + rank * factors.a_row_stride};
      const Row b_column{factors.b, dtype, pair.expert * factors.b_expert_stride + rank, factors.b_row_stride};
      const double value = shrunk_gradient[pair.row][rank] = factors.scale * dot(b_column, gradient, y.size);
      for (std::int64_t i = 0; i < x.size; ++i) x_gradient[i] += value * a[i];
    }
  }
};

struct BackwardProblem {
  Problem problem;
  DType routed_dtype;  // of the factors
  DType shared_dtype;
};

// The routed experts or the shared one, over the whole batch.
class BackwardPass {
 public:
  BackwardPass(const BackwardProblem& whole, bool shared, std::int64_t tokens, Arena& arena)
      : problem_(whole.problem),
        weights_(shared ? problem_.shared : problem_.routed),
        shared_(shared),
        choices_(!weights_.defined() ? 0
                 : shared            ? 1
                                     : problem_.config.top_k),
        pairs_(tokens * choices_),
        members_(arena.take<std::int64_t>(pairs_)) {
    if (choices_ == 0) return;
    const auto product = [&](const Projection& projection, PairRows input) {
      return Product(projection, shared ? whole.shared_dtype : whole.routed_dtype, input, arena, pairs_,
                     problem_.max_rank);
    };
    input_ = PairRows(arena, pairs_, is_linear() ? weights_.width() : weights_.hidden());
    input_gradient_ = PairRows(arena, pairs_, input_.size);
    activated_gradient_ = is_linear() ? input_gradient_ : PairRows(arena, pairs_, weights_.width());
    if (weights_.gated()) gate_ = product(weights_.gate, input_);
    if (!is_linear()) up_ = product(weights_.up, input_);
    down_ = product(weights_.down, is_linear() ? input_ : PairRows(arena, pairs_, weights_.width()));
  }

  void run(const BackwardCall& call) {
    if (choices_ == 0) return;
    call_ = &call;
    const ExpertFactors& tables = shared_ ? call.fused.shared : call.fused.routed;
    gate_.table = tables.gate;
    up_.table = tables.up;
    down_.table = tables.down;
    const Strided weights_gradient(shared_ ? call.shared_weights_gradient : call.routing_gradient);
    for_each_index(pairs_, problem_.threads, [&](std::int64_t row) {
      const Pair pair = pair_at(row);
      if (pair.expert >= 0) forward(pair);
      const double gradient = pair.expert >= 0 ? backward(pair) : 0;
      if (weights_gradient) weights_gradient.set_value(pair.token, pair.choice, static_cast<float>(gradient));
    });
    for (const SlotGradients& each : call.factors) write_factors(each.slot, shared_ ? each.shared : each.routed);
  }

  /// What these experts add to one element of a token's input gradient.
  double input_gradient(std::int64_t token, std::int64_t column) const {
    double sum = 0;
    for (int choice = 0; choice < choices_; ++choice) {
      const Pair pair = pair_at(token * choices_ + choice);
      if (pair.expert >= 0) sum += (weights_input() ? routing_weight(pair) : 1) * input_gradient_[pair.row][column];
    }
    return sum;
  }

 private:
  bool is_linear() const { return !weights_.up.weight.defined(); }
  bool weights_input() const { return !shared_ && problem_.config.weight_on_input; }

  Pair pair_at(std::int64_t row) const {
    const std::int64_t token = row / choices_;
    const int choice = static_cast<int>(row % choices_);
    return {row, token, choice, shared_ ? 0 : ExpertLookup(call_->batch, weights_.experts()).expert_of(token, choice)};
  }

  double routing_weight(const Pair& pair) const {
    const Strided weights(shared_ ? call_->batch.shared_weights : call_->batch.routing.weights);
    return weights ? weights.value(pair.token, pair.choice) : 1;
  }

  void forward(const Pair& pair) const {
    const SlotLookup& slots = call_->fused.slots;
    const Activation& activation = problem_.config.activation;
    const Row x = row_of(call_->batch.input, pair.token);
    const double weight = weights_input() ? routing_weight(pair) : 1;
    for (std::int64_t i = 0; i < input_.size; ++i) input_[pair.row][i] = weight * x[i];
    if (weights_.gated()) gate_.forward(slots, pair);
    if (!is_linear()) up_.forward(slots, pair);
    for (std::int64_t i = 0; i < up_.y.size; ++i) {
      const double up = up_.y[pair.row][i];
      down_.x[pair.row][i] =
          weights_.gated() ? activate(activation, gate_.y[pair.row][i], up) : activate(activation, up);
    }
    down_.forward(slots, pair);
  }

  // Returns the gradient of the pair's routing weight.
  double backward(const Pair& pair) const {
    const SlotLookup& slots = call_->fused.slots;
    const Row given = problem_.config.no_combine ? row_of(call_->output_gradient, pair.token, pair.choice)
                                                 : row_of(call_->output_gradient, pair.token);
    const double scaling = shared_ ? 1 : problem_.config.routed_scaling_factor;
    const double weight = weights_input() ? 1 : routing_weight(pair);
    for (std::int64_t i = 0; i < down_.y.size; ++i) down_.y_gradient[pair.row][i] = scaling * weight * given[i];
    std::fill_n(activated_gradient_[pair.row], activated_gradient_.size, 0.0);
    std::fill_n(input_gradient_[pair.row], input_gradient_.size, 0.0);
    down_.backward(slots, pair, activated_gradient_[pair.row]);
    if (is_linear()) return 0;  // it has no routing weight

    differentiate_activation(pair);
    if (weights_.gated()) gate_.backward(slots, pair, input_gradient_[pair.row]);
    up_.backward(slots, pair, input_gradient_[pair.row]);
    if (weights_input()) return dot(row_of(call_->batch.input, pair.token), input_gradient_[pair.row], input_.size);
    return scaling * dot(given, down_.y[pair.row], down_.y.size);
  }

  void differentiate_activation(const Pair& pair) const {
    const Activation& activation = problem_.config.activation;
    const TensorView& all_kept = shared_ ? call_->fused.shared_preactivations : call_->fused.routed_preactivations;
    const Strided kept(all_kept.select(0, pair.token).select(0, pair.choice));
    for (std::int64_t i = 0; i < up_.y.size; ++i) {
      const double gradient = activated_gradient_[pair.row][i];
      const double up = up_.y[pair.row][i];
      const double first = weights_.gated() ? gate_.y[pair.row][i] : up;
      const double through_first = kept.value(0, i) > activation.limit ? 0 : gradient * slope(activation, first);
      if (!weights_.gated()) {
        up_.y_gradient[pair.row][i] = through_first;
        continue;
      }
      const double factor = std::clamp<double>(up, -activation.limit, activation.limit) + activation.up_offset;
      gate_.y_gradient[pair.row][i] = through_first * factor;
      const bool clamped = std::abs(kept.value(1, i)) > activation.limit;
      up_.y_gradient[pair.row][i] = clamped ? 0 : gradient * activate(activation, first);
    }
  }

  // The gradient of A is the sum over the pairs of shrunk_gradient x^T, and that of B the sum of y_gradient shrunk^T.
  void write_factors(int slot, const ExpertGradients& wanted) const {
    const auto of_a = [&](const Product& product, std::int64_t pair, std::int64_t rank, std::int64_t column) {
      return is_read(product, slot, rank) ? product.shrunk_gradient[pair][rank] * product.x[pair][column] : 0;
    };
    const auto write = [&](const Product& product, const Lora& lora, bool with_a) {
      if (with_a) write_sums(lora.a, slot, [&](auto... place) { return of_a(product, place...); });
      write_sums(lora.b, slot, [&](std::int64_t pair, std::int64_t row, std::int64_t rank) {
        return is_read(product, slot, rank) ? product.y_gradient[pair][row] * product.shrunk[pair][rank] : 0;
      });
    };
    const bool one_a = wanted.gate.a == wanted.up.a;
    if (one_a)
      write_sums(wanted.up.a, slot, [&](auto... place) { return of_a(gate_, place...) + of_a(up_, place...); });
    write(gate_, wanted.gate, !one_a);
    write(up_, wanted.up, !one_a);
    write(down_, wanted.down, true);
  }

  bool is_read(const Product& product, int slot, std::int64_t rank) const {
    return rank < call_->fused.slots.rank_of(slot, product.table[slot].rank);
  }

  // Each element of an expert's matrix gets the sum of term(pair, row, column) over the slot's pairs with that expert.
  template <class Term>
  void write_sums(const TensorView& view, int slot, Term term) const {
    for (int expert = 0; view.defined() && expert < view.shape[0]; ++expert) {
      std::size_t count = 0;
      for (std::int64_t row = 0; row < pairs_; ++row) {
        const Pair pair = pair_at(row);
        const bool matches = view.shape[0] == 1 ? pair.expert >= 0 : pair.expert == expert;
        if (matches && call_->fused.slots.slot_of(pair.token) == slot) members_[count++] = row;
      }
      const Strided matrix(view.select(0, expert));
      for_each_index(view.shape[1], problem_.threads, [&](std::int64_t row) {
        for (std::int64_t column = 0; column < view.shape[2]; ++column) {
          double sum = call_->accumulates ? matrix.value(row, column) : 0;
          for (const std::int64_t pair : std::span(members_, count)) sum += term(pair, row, column);
          matrix.set_value(row, column, static_cast<float>(sum));
        }
      });
    }
  }

  const Problem& problem_;
  const ExpertWeights& weights_;
  bool shared_;
  int choices_;
  std::int64_t pairs_;
  std::int64_t* members_;  // the pairs of one sum
  PairRows input_;         // after any weight_on_input
  PairRows input_gradient_;
  PairRows activated_gradient_;
  Product gate_;
  Product up_;
  Product down_;
  const BackwardCall* call_ = nullptr;
};

class ReferenceBackward final : public Differentiable {
 public:
  explicit ReferenceBackward(const BackwardProblem& problem) : problem_(problem) {}

  std::size_t backward_workspace_bytes(std::int64_t tokens) const override {
    Arena arena;
    for (const bool shared : {false, true}) BackwardPass(problem_, shared, tokens, arena);
    return arena.used();
  }

  void backward(const BackwardCall& call) const override {
    const std::int64_t tokens = call.batch.input.shape[0];
    Arena arena(call.workspace.data);
    BackwardPass routed(problem_, false, tokens, arena);
    BackwardPass shared(problem_, true, tokens, arena);
    routed.run(call);
    shared.run(call);
    if (!call.input_gradient.defined()) return;
    for_each_index(tokens, problem_.problem.threads, [&](std::int64_t token) {
      for (std::int64_t column = 0; column < call.input_gradient.shape[1]; ++column) {
        double sum = routed.input_gradient(token, column) + shared.input_gradient(token, column);
        if (call.fused.addend.defined()) sum += row_of(call.fused.addend, token)[column];
        Strided(call.input_gradient).set_value(token, column, static_cast<float>(sum));
      }
    });
  }

 private:
  BackwardProblem problem_;
};

}  // namespace

std::unique_ptr<Differentiable> make_backward(const Problem& problem) {
  return std::make_unique<ReferenceBackward>(BackwardProblem{problem, problem.routed.dtype(), problem.shared.dtype()});
}

std::unique_ptr<Differentiable> make_backward(const DenseProblem& dense) {
  const TensorView outline = TensorView::contiguous(nullptr, dense.dtype, dense.device, {dense.out, dense.in});
  const Problem problem{.shared = {.down = {(dense.weight.defined() ? dense.weight : outline).repeat(0)}},
                        .threads = dense.threads,
                        .max_rank = dense.max_rank};
  return std::make_unique<ReferenceBackward>(BackwardProblem{problem, dense.dtype, dense.dtype});
}

}  // namespace moiety::reference
