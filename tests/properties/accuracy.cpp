#include <algorithm>
#include <cmath>
#include <functional>

#include "properties/checks.hpp"
#include "properties/verdict.hpp"

namespace moiety::test {
namespace {

double unit_roundoff(DType dtype) { return dtype == DType::kBF16 ? 0x1p-8 : dtype == DType::kF16 ? 0x1p-11 : 0x1p-24; }

// The errors of an f32 sum of n terms add up like a random walk.
double roundoff_of_sums(const Scenario& scenario) {
  const Sizes& sizes = scenario.sizes;
  const std::int64_t longest = std::max({sizes.hidden, sizes.width, sizes.shared_width, sizes.latent});
  return 4 * unit_roundoff(DType::kF32) * std::sqrt(static_cast<double>(longest + 16));
}

// In fixed point, a block's greatest value has 15 bits.
double roundoff_of_operands(const Engine& engine, const Scenario& scenario) {
  const DType weights = scenario.sizes.dtype;
  if (engine.rounds_to(weights)) return unit_roundoff(weights);
  const auto in_fixed_point = [&](const Coding& coding) { return engine.uses_fixed_point(weights, coding.format); };
  return std::ranges::any_of(scenario.codings, in_fixed_point) ? 0x1p-15 : 0;
}

template <class Number>
double root_mean_square(const std::vector<Number>& values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return std::sqrt(sum / static_cast<double>(values.size()));
}

double root_mean_square(const Results& results) {
  std::vector<float> sizes;
  for (const Result& result : results) sizes.push_back(static_cast<float>(root_mean_square(result.output)));
  return root_mean_square(sizes);
}

// A rounding errs by 0.43 u of its value, as a standard deviation, and a product passes that share on to the size of
// its whole row. A token meets up to six (input, two shrinks, activation, an expert's output, and the input again in
// the gated product), and ten with latent projections; the activation may double them.
class Tolerance {
 public:
  Tolerance(const Trial& trial, const Results& expected) : typical_(root_mean_square(expected)) {
    constexpr double kDeviations = 5;
    const Scenario& scenario = trial.sample.scenario;
    const double unit = roundoff_of_sums(scenario) + roundoff_of_operands(trial.engine, scenario);
    of_row_ = kDeviations * 2 * 0.43 * std::sqrt(scenario.sizes.latent > 0 ? 10 : 6) * unit;
    of_value_ = unit_roundoff(scenario.in_place ? scenario.input_dtype : scenario.output_dtype);
  }

  std::vector<double> bounds(const std::vector<float>& expected) const {
    // A short row can be small by cancellation, but one that is zero has no experts and must be exact.
    const double size = root_mean_square(expected);
    const double shared = size == 0 ? 0 : of_row_ * std::max(size, typical_);
    std::vector<double> each;
    for (const float value : expected) each.push_back(shared + of_value_ * std::abs(value));
    return each;
  }

 private:
  double typical_;
  double of_row_;
  double of_value_;
};

// The first tokens, which try each adapter, the last, and some from between.
std::vector<std::int64_t> sampled_positions(std::int64_t tokens) {
  constexpr std::int64_t kEdge = 12;
  const std::int64_t step = tokens / 32 + 1;
  std::vector<std::int64_t> positions;
  for (std::int64_t i = 0; i < tokens; ++i) {
    if (i < kEdge || i >= tokens - kEdge || i % step == 0) positions.push_back(i);
  }
  return positions;
}

// Whether a nudge of the input within f32's errors makes the reference choose these experts too.
bool is_near_tie(Subject& reference, const Token& token, const std::vector<std::int64_t>& experts) {
  Tensors dice;
  Tokens nudged(64, token);
  for (Token& copy : nudged) {
    for (float& value : copy.input) value *= 1 + static_cast<float>(dice.pick(-100, 100)) * 1e-6F;
  }
  return std::ranges::any_of(reference.run(nudged), [&](const Result& result) { return result.experts == experts; });
}

std::string check_routing(const Trial& trial, Subject& reference, const std::vector<std::int64_t>& positions) {
  const Results expected = reference.run(picked(trial.sample.tokens, positions));
  Verdict ids("the router's ids");
  Verdict weights("the router's weights");
  const auto as_floats = [](const Result& result) {
    return std::vector<float>(result.experts.begin(), result.experts.end());
  };
  // Logits have about unit size, and no score is steeper than they are.
  const std::vector<double> bounds(trial.sample.scenario.config.top_k, 10 * roundoff_of_sums(trial.sample.scenario));
  for (std::size_t i = 0; i < positions.size(); ++i) {
    const Token& token = trial.sample.tokens[positions[i]];
    const Result& actual = trial.results[positions[i]];
    if (actual.experts != expected[i].experts && is_near_tie(reference, token, actual.experts)) continue;
    ids.compare(positions[i], token, as_floats(actual), as_floats(expected[i]));
    weights.compare(positions[i], token, actual.weights, expected[i].weights, bounds);
  }
  return ids.report() + weights.report();
}

// So that a near tie in the router is not taken for an error of the experts.
Tokens replaying(Tokens tokens, const Results& results) {
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    if (results[i].experts.empty()) continue;
    tokens[i].experts = results[i].experts;
    tokens[i].weights = results[i].weights;
  }
  return tokens;
}

std::vector<float> difference(std::vector<float> first, const std::vector<float>& second) {
  std::ranges::transform(first, second, first.begin(), std::minus<>());
  return first;
}

}  // namespace

std::string check_accuracy(const Trial& trial, Subject& reference) {
  const Sample& sample = trial.sample;
  const std::vector<std::int64_t> positions = sampled_positions(sample.scenario.tokens);
  if (sample.scenario.router) {
    if (std::string report = check_routing(trial, reference, positions); !report.empty()) return report;
  }

  const Results bases = trial.subject.run(without_adapters(sample.tokens));
  const Tokens tokens = picked(replaying(sample.tokens, trial.results), positions);
  const Results expected = reference.run(tokens);
  const Results expected_bases = reference.run(picked(replaying(without_adapters(sample.tokens), bases), positions));
  const Tolerance tolerance(trial, expected);

  Verdict base("the output without adapters");
  Verdict output("the output");
  Verdict effect("the RMS error of the adapters' effect");
  bool effect_shows = false;
  for (std::size_t i = 0; i < positions.size(); ++i) {
    const std::int64_t position = positions[i];
    const std::vector<double> bounds = tolerance.bounds(expected[i].output);
    const std::vector<double> base_bounds = tolerance.bounds(expected_bases[i].output);
    base.compare(position, tokens[i], bases[position].output, expected_bases[i].output, base_bounds);
    output.compare(position, tokens[i], trial.results[position].output, expected[i].output, bounds);

    // Over a long row the errors average out, so the effect as a whole is held to less than each value's bound.
    const double share = std::min(1.0, 0.3 + 2 / std::sqrt(static_cast<double>(bounds.size())));
    const double effect_bound = share * (root_mean_square(bounds) + root_mean_square(base_bounds));
    const std::vector<float> wanted = difference(expected[i].output, expected_bases[i].output);
    const std::vector<float> error =
        difference(difference(trial.results[position].output, bases[position].output), wanted);
    effect.compare(position, tokens[i], {static_cast<float>(root_mean_square(error))}, {0}, {effect_bound});
    effect_shows |= root_mean_square(wanted) > 2 * effect_bound;
  }
  // Each of these explains the next, so one is enough.
  for (const Verdict* verdict : {&base, &output, &effect}) {
    if (std::string report = verdict->report(); !report.empty()) return report;
  }
  return sample.scenario.directed && !sample.adapters.empty() && !effect_shows
             ? "  the tolerance would hide a dropped adapter\n"
             : "";
}

}  // namespace moiety::test
