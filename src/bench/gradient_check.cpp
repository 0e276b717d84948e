// Plain code can only multiply by a matrix and not by its transpose. So it finds how the output moves along some
// direction, and the check compares that with the gradient's component in the same direction.
#include "bench/gradient_check.hpp"

#include <cmath>
#include <numeric>
#include <optional>

#include "bench/plain.hpp"
#include "core/runtime.hpp"
#include "core/text.hpp"

namespace moiety::bench {
namespace {

constexpr std::array kExpertTargets{Target::kGate, Target::kUp, Target::kDown};

double inner(const Values& first, const Values& second) {
  return std::inner_product(first.begin(), first.end(), second.begin(), 0.0);
}

// A move of the input, or of one target's factors: its product B A then changes by that of `factors`.
struct Direction {
  Values input;
  std::optional<Target> target;
  Lora factors;
};

// How a pair's unweighted output changes along the direction.
Values output_change(const Model& model, const Values& input, int expert, int adapter, const Direction& direction) {
  const auto change = [&](Target target, const Values& x, const Values& x_change) {
    const Values through_x = plain_product(model, target, expert, adapter, x_change);
    if (direction.target != target) return through_x;
    return plus(through_x, 1, plain_update(model.machine(), direction.factors, expert, x));
  };
  const Values gate = plain_product(model, Target::kGate, expert, adapter, input);
  const Values gate_change = change(Target::kGate, input, direction.input);
  Values hidden = plain_product(model, Target::kUp, expert, adapter, input);
  Values hidden_change = change(Target::kUp, input, direction.input);
  for (std::size_t i = 0; i < hidden.size(); ++i) {
    const float sigmoid = 1 / (1 + std::exp(-gate[i]));
    const float slope = sigmoid * (1 + gate[i] * (1 - sigmoid));
    hidden_change[i] = hidden_change[i] * gate[i] * sigmoid + hidden[i] * slope * gate_change[i];
    hidden[i] *= gate[i] * sigmoid;
  }
  return change(Target::kDown, hidden, hidden_change);
}

class GradientCheck {
 public:
  GradientCheck(const Model& model, const Batches& batches, const Gradients& gradients, std::int64_t token)
      : model_(model),
        gradients_(gradients),
        token_(token),
        batch_(batches[batches.count - 1]),
        adapter_(batches.adapters[(batches.count - 1) * batches.tokens + token]),
        experts_(download<std::int32_t>(batch_.routing.ids.select(0, token), stream())),
        weights_(entry(batch_.routing.weights, token)),
        input_(entry(batch_.input, token)),
        given_(entry(gradients.output, token)) {}

  void check_token() const {
    Direction direction{Values(input_.size())};
    for (std::size_t i = 0; i < input_.size(); ++i) direction.input[i] = random_value(i, token_);
    const Values routing = entry(gradients_.routing_weights, token_);
    double expected = 0;
    for (std::size_t j = 0; j < experts_.size(); ++j) {
      expected += weights_[j] * inner(given_, output_change(model_, input_, experts_[j], adapter_, direction));
      const Values output = plain_output(model_, experts_[j], adapter_, input_);
      require_near("a routing weight", routing[j], inner(given_, output), typical_product(given_, output));
    }
    require_component("the input", entry(gradients_.input, token_), direction.input, expected);
  }

  /// The output depends only on B A, so growing A changes it just as growing B does. That ties the two sums over all
  /// of an expert's tokens together.
  void check_factors_agree() const {
    for (const Target target : kExpertTargets) {
      const Lora& lora = model_.adapter(adapter_)[target];
      const Lora& found = gradients_.adapters[adapter_].factors[target];
      require_component(text("{}'s A, against that of its B,", name_of(target)), of_expert(found.a), of_expert(lora.a),
                        inner(of_expert(found.b), of_expert(lora.b)));
    }
  }

  /// After a backward in which only this token's output had a gradient. Another adapter gives the directions.
  void check_factors_of_lone_token() const {
    for (const Target target : kExpertTargets) {
      const Lora& own = model_.adapter(adapter_)[target];
      const Lora& other = model_.adapter((adapter_ + 1) % kAdapters)[target];
      const Lora& found = gradients_.adapters[adapter_].factors[target];
      const auto expected = [&](const Lora& factors) {
        const Direction direction{Values(input_.size()), target, factors};
        return weights_[0] * inner(given_, output_change(model_, input_, experts_[0], adapter_, direction));
      };
      require_component(text("{}'s A", name_of(target)), of_expert(found.a), of_expert(other.a),
                        expected({other.a, own.b, own.scale}));
      require_component(text("{}'s B", name_of(target)), of_expert(found.b), of_expert(other.b),
                        expected({own.a, other.b, own.scale}));
    }
  }

 private:
  Stream stream() const { return model_.machine().stream(); }
  Values entry(const TensorView& view, std::int64_t index) const {
    return download<float>(view.select(0, index), stream());
  }
  Values of_expert(const TensorView& factor) const { return entry(factor, experts_[0]); }

  // Of two unrelated vectors.
  static double typical_product(const Values& first, const Values& second) {
    return norm(first) * norm(second) / std::sqrt(static_cast<double>(first.size()));
  }

  void require_component(const std::string& of, const Values& gradient, const Values& direction,
                         double expected) const {
    require_near(of, inner(gradient, direction), expected, typical_product(gradient, direction));
  }

  // The error of a component is a normal variable, so this allows it several deviations.
  void require_near(const std::string& of, double got, double expected, double typical) const {
    if (std::abs(got - expected) <= 4 * tolerance(model_.kind()) * typical) return;
    fail(ErrorCode::kDevice, "wrong result: at token {}, the gradient of {} gives {:.4g} for {:.4g}", token_, of, got,
         expected);
  }

  const Model& model_;
  const Gradients& gradients_;
  std::int64_t token_;
  Batch batch_;
  int adapter_;
  std::vector<std::int32_t> experts_;
  Values weights_;
  Values input_;
  Values given_;
};

void require_finite(const Model& model, const Gradients& gradients) {
  std::vector<TensorView> results{gradients.input, gradients.routing_weights};
  for (const AdapterGradients& adapter : gradients.adapters) {
    for (const Target target : kExpertTargets) {
      results.insert(results.end(), {adapter.factors[target].a, adapter.factors[target].b});
    }
  }
  for (const TensorView& result : results) {
    if (!runtime_of(result.device).find_non_finite({&result, 1}, DType::kF32, model.machine().stream())) continue;
    fail(ErrorCode::kDevice, "wrong result: a gradient has values that are not finite, or were never written");
  }
}

}  // namespace

void check_gradients(const Model& model, const Batches& batches, const Gradients& gradients,
                     const std::function<void()>& run) {
  const Machine& machine = model.machine();
  const std::int64_t last = batches.tokens - 1;
  run();
  require_finite(model, gradients);
  for (const std::int64_t token : {std::int64_t{0}, last / 3, last}) {
    const GradientCheck check(model, batches, gradients, token);
    check.check_token();
    check.check_factors_agree();
  }

  const TensorView others = gradients.output.slice(0, 0, last);
  const Tensor kept(others.dtype, others.device, {last, others.shape[1]});
  copy(kept, others, machine.stream());
  runtime_of(others.device).fill(others.data, 0, kept.bytes(), machine.stream());
  run();
  GradientCheck(model, batches, gradients, last).check_factors_of_lone_token();
  copy(others, kept, machine.stream());
  synchronize(machine.device(), machine.stream());
}

}  // namespace moiety::bench
