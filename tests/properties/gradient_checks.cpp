#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>

#include "core/text.hpp"
#include "properties/gradients.hpp"

namespace moiety::test {
namespace {

using GradientList = std::vector<Gradient>;

// Of a slice's norm, plus that of a typical one. A gradient passes through about eight roundings to the experts' type,
// each of up to half a unit in the last place. In f32 the long sums matter more.
double gradient_tolerance(const Scenario& scenario) {
  const auto either_is = [&](DType dtype) { return scenario.sizes.dtype == dtype || scenario.output_dtype == dtype; };
  return either_is(DType::kBF16) ? 0.02 : either_is(DType::kF16) ? 0.0025 : 2e-5;
}

// The root mean square of the values that are not zero, over all gradients of a name. It bounds the error of a slice
// whose own terms happen to cancel. The samples are drawn so that a term is never far below 1.
std::map<std::string, double> typical_values(const GradientList& expected) {
  std::map<std::string, std::pair<double, double>> sums;
  for (const Gradient& gradient : expected) {
    auto& [squares, count] = sums[gradient.name];
    for (const double value : gradient.values) {
      squares += value * value;
      count += value != 0 ? 1 : 0;
    }
  }
  std::map<std::string, double> typical;
  for (const auto& [name, sum] : sums) typical[name] = std::max(std::sqrt(sum.first / std::max(sum.second, 1.0)), 0.05);
  return typical;
}

std::string title_of(const Gradient& gradient) {
  return gradient.adapter < 0 ? gradient.name : text("adapter {}'s {}", gradient.adapter, gradient.name);
}

bool same_values(const std::vector<float>& first, const std::vector<float>& second) {
  return first.size() == second.size() && std::memcmp(first.data(), second.data(), first.size() * sizeof(float)) == 0;
}

// Compares each token's row and each expert's matrix, since one figure for a whole tensor can hide a wrong one.
class Judge {
 public:
  Judge(const Sample& sample, const GradientList& expected)
      : sample_(sample), expected_(expected), typical_(typical_values(expected)) {}

  /// It leaves out the adapter `spoiled` and its tokens.
  void compare(const char* check, const GradientList& actual, std::optional<int> spoiled = {}) {
    for (const Gradient& gradient : actual) {
      if (gradient.adapter == spoiled) continue;
      const auto is_same = [&](const Gradient& other) {
        return other.adapter == gradient.adapter && other.name == gradient.name;
      };
      compare(check, gradient, *std::ranges::find_if(expected_, is_same), spoiled);
    }
  }

  void compare_bits(const char* check, const GradientList& actual, const GradientList& earlier) {
    for (std::size_t i = 0; i < actual.size(); ++i) {
      if (!same_values(actual[i].values, earlier[i].values)) add(check, title_of(actual[i]) + " has other bits");
    }
  }

  void add(const char* check, const std::string& fault) {
    constexpr int kMostLines = 8;  // only the end of a long log may be kept
    if (++faults_ <= kMostLines) report_ += text("  {}: {}\n", check, fault);
  }
  const std::string& report() const { return report_; }

 private:
  void compare(const char* check, const Gradient& actual, const Gradient& expected, std::optional<int> spoiled) {
    const std::int64_t size = std::ssize(expected.values) / expected.slices;
    const double typical = typical_.at(expected.name) * std::sqrt(static_cast<double>(size));
    // What no token reaches is exactly zero. A rounding may decide whether one gets through a ReLU, and a router's
    // terms may cancel.
    const bool zeros_are_exact =
        sample_.scenario.config.activation.kind != ActivationKind::kRelu2 && !expected.name.starts_with("router");
    std::string first;
    int wrong = 0;
    for (std::int64_t slice = 0; slice < expected.slices; ++slice) {
      if (actual.adapter < 0 && sample_.tokens[slice].adapter == spoiled) continue;
      double error = 0;
      double norm = 0;
      for (std::int64_t i = slice * size; i < (slice + 1) * size; ++i) {
        const double difference = double{actual.values[i]} - expected.values[i];
        error += difference * difference;
        norm += double{expected.values[i]} * expected.values[i];
      }
      const double bound =
          norm == 0 && zeros_are_exact ? 0 : gradient_tolerance(sample_.scenario) * (std::sqrt(norm) + typical);
      if (std::sqrt(error) <= bound || wrong++ > 0) continue;
      first = text("{} is off by {:.3g}, with a norm of {:.3g} and {:.3g} allowed", slice, std::sqrt(error),
                   std::sqrt(norm), bound);
    }
    if (wrong == 0) return;
    const char* kind = actual.adapter < 0 ? "token" : "expert";
    add(check, text("{}: {} of {} {}s are wrong; {} {}", title_of(actual), wrong, expected.slices, kind, kind, first));
  }

  const Sample& sample_;
  const GradientList& expected_;
  std::map<std::string, double> typical_;
  int faults_ = 0;
  std::string report_;
};

std::vector<float> outputs_of(const Results& results) {
  std::vector<float> all;
  for (const Result& result : results) all.insert(all.end(), result.output.begin(), result.output.end());
  return all;
}

void check_logits(Judge& judge, const std::vector<float>& actual, const std::vector<float>& expected) {
  constexpr float kAllowed = 0.03F;  // they are about 1, and an adapter's shrunk row may be rounded to 16 bits
  const auto [wrong, right] =
      std::ranges::mismatch(actual, expected, [](float a, float b) { return std::abs(a - b) <= kAllowed; });
  if (wrong != actual.end()) judge.add("logits", text("entry {} is {} for {}", wrong - actual.begin(), *wrong, *right));
}

// A third of the batch fits in the workspace, so the later chunks add to the adapters' gradients.
void check_in_chunks(Judge& judge, const Engine& engine, const Sample& sample, const Subject& uncapped,
                     const std::vector<float>& output) {
  constexpr std::size_t kForIds = 4096;
  const std::int64_t third = ceil_div(sample.scenario.tokens, 3);
  const std::size_t cap = std::max(uncapped.backward_workspace_bytes(third), uncapped.workspace_bytes(third));
  Subject capped(sample, engine.backend, 1, cap + kForIds + third * sizeof(std::int64_t));
  TrainingStep step(capped, sample.tokens);
  if (!same_values(step.output(), output)) judge.add("in chunks", "the output has other bits");
  judge.compare("in chunks", step.backward());
}

void check_isolation(Judge& judge, const Sample& sample, Subject& subject) {
  if (sample.adapters.empty()) return;
  Tokens tokens = sample.tokens;
  for (Token& token : tokens) {
    if (token.adapter == 0) std::ranges::fill(token.input, std::numeric_limits<float>::quiet_NaN());
  }
  subject.spoil_adapter(0);
  judge.compare("beside an adapter and tokens of NaN", TrainingStep(subject, tokens).backward(), 0);
}

}  // namespace

ExpectedGradients::ExpectedGradients(const Sample& sample)
    // Time on a machine with a GPU is scarce, and it runs one program of tests at a time.
    : sample_(sample), reference_(sample, "reference", has_gpu() ? 0 : 1), step_(reference_, sample.tokens) {}

// A gradient jumps where a router's choice changes and at an activation's limit. So there the reference follows the
// forward that it is compared with.
const GradientList& ExpectedGradients::after(const TrainingStep& forward) {
  const bool jumps = sample_.scenario.router || std::isfinite(sample_.scenario.config.activation.limit);
  if (jumps) step_.adopt_saved(forward);
  if (jumps || gradients_.empty()) gradients_ = step_.backward();
  return gradients_;
}

std::string check_gradients(const Engine& engine, const Sample& sample, ExpectedGradients& expected) {
  Subject subject(sample, engine.backend);
  TrainingStep step(subject, sample.tokens);
  const GradientList gradients = step.backward();
  Judge judge(sample, expected.after(step));
  if (!same_values(step.output(), outputs_of(subject.run(sample.tokens)))) {
    judge.add("saving", "the output has other bits than a plain forward's");
  }
  check_logits(judge, step.logits(), expected.logits());
  judge.compare("accuracy", gradients);
  if (!judge.report().empty()) return judge.report();

  judge.compare_bits("a second backward", step.backward({}, Scratch::kZeros), gradients);
  // Each scenario tries one of the ways to want less.
  const Wanted parts[] = {{.weights = false, .adapter = -1},
                          {.input = false, .weights = false, .adapter = 0},
                          {.input = false, .adapter = -1},
                          {.input = false, .weights = false, .a = false},
                          {.weights = false, .b = false}};
  judge.compare("a part of the results",
                step.backward(parts[(sample.scenario.name.size() + sample.scenario.seed) % std::size(parts)]));
  if (engine.isa != nullptr) {
    Subject threaded(sample, engine.backend, 3);
    judge.compare_bits("three threads", TrainingStep(threaded, sample.tokens).backward(), gradients);
  }
  check_in_chunks(judge, engine, sample, subject, step.output());
  check_isolation(judge, sample, subject);
  return judge.report();
}

}  // namespace moiety::test
