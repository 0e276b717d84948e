#include <algorithm>
#include <limits>
#include <numeric>

#include "core/text.hpp"
#include "properties/checks.hpp"
#include "properties/verdict.hpp"

namespace moiety::test {
namespace {

using Positions = std::vector<std::int64_t>;
constexpr std::int64_t kStranger = -1;

// The routing follows the output, as further columns.
std::vector<float> all_values(const Result& result) {
  std::vector<float> values = result.output;
  values.insert(values.end(), result.experts.begin(), result.experts.end());
  values.insert(values.end(), result.weights.begin(), result.weights.end());
  return values;
}

Positions run_of(std::int64_t first, std::int64_t count) {
  Positions positions(count);
  std::iota(positions.begin(), positions.end(), first);
  return positions;
}

class Invariance {
 public:
  explicit Invariance(const Trial& trial)
      : trial_(trial), tokens_(trial.sample.tokens), count_(std::ssize(tokens_)), dice_(trial.sample.scenario.seed) {}

  std::string check() {
    const Positions all = run_of(0, count_);
    expect_same("again, in a zeroed workspace", all, trial_.subject.run(tokens_, Scratch::kZeros));
    expect_same("permuted, in the last call's workspace", shuffled(all), Scratch::kLastCall);
    check_batch_sizes();
    check_neighbours();
    if (trial_.engine.isa != nullptr) {
      expect_same("on 3 threads", all, Subject(trial_.sample, trial_.engine.backend, 3).run(tokens_));
    }
    if (!trial_.engine.path.empty() && trial_.engine.path != "grouped") {
      const ScopedVariable grouped("MOIETY_CUDA_PATH", "grouped");
      expect_same("on the grouped path", all, Subject(trial_.sample, trial_.engine.backend).run(tokens_));
    }
    return report_ + (others_.empty() ? "" : text("  bits also differ{}\n", others_));
  }

 private:
  Positions shuffled(Positions positions) {
    for (std::int64_t i = std::ssize(positions) - 1; i > 0; --i) std::swap(positions[i], positions[dice_.pick(0, i)]);
    return positions;
  }

  void check_batch_sizes() {
    for (const std::int64_t position : {std::int64_t{0}, dice_.pick(0, count_ - 1)}) {
      expect_same(text("with token {} alone", position), {position});
    }
    for (std::int64_t count = count_ * 2 / 5; count > 1; count = count * 2 / 5) {
      expect_same(text("in a batch of {}", count), run_of(dice_.pick(0, count_ - count), count), Scratch::kLastCall);
    }
    // A short batch also grows, past the sizes at which kernels change their tiles.
    const Scenario& scenario = trial_.sample.scenario;
    const std::int64_t rows = dice_.pick(0, 1) == 0 ? 40 : 280;
    Positions longer(std::min<std::int64_t>(rows * scenario.sizes.experts / scenario.config.top_k,
                                            std::min<std::int64_t>(100'000 / scenario.sizes.hidden, 600)));
    std::ranges::generate(longer, [&] { return dice_.pick(0, count_ - 1); });
    if (std::ssize(longer) > 2 * count_) expect_same(text("in a batch of {}", longer.size()), longer);
  }

  // Runs the batch with the tokens that `replaces` picks swapped for what `neighbour` gives.
  template <class Replaces, class Neighbour>
  void expect_same_beside(const char* check, Replaces replaces, Neighbour neighbour) {
    Tokens tokens = tokens_;
    Positions positions = run_of(0, count_);
    for (std::int64_t i = 0; i < count_; ++i) {
      if (!replaces(i)) continue;
      tokens[i] = neighbour(i);
      positions[i] = kStranger;
    }
    expect_same(check, positions, trial_.subject.run(tokens));
  }

  void check_neighbours() {
    const auto half = [&](std::int64_t /*position*/) { return dice_.pick(0, 1) == 0; };
    expect_same_beside("beside other tokens", half, [&](std::int64_t i) { return trial_.sample.strangers[i]; });
    expect_same_beside(
        "in a batch that names no adapter", [&](std::int64_t i) { return tokens_[i].adapter >= 0; },
        [&](std::int64_t i) { return without_adapters({tokens_[i]}).front(); });
    expect_same_beside("beside NaN and Inf", half, [&](std::int64_t i) {
      constexpr float kPoisons[] = {std::numeric_limits<float>::quiet_NaN(), std::numeric_limits<float>::infinity(),
                                    -1e30F};
      Token token = tokens_[i];
      token.shared_weight = kPoisons[i % 3];
      std::ranges::fill(token.input, kPoisons[i % 3]);
      if (i % 2 == 0) std::ranges::fill(token.weights, kPoisons[i % 3]);
      return token;
    });
  }

  void expect_same(const std::string& check, const Positions& positions, Scratch scratch = Scratch::kOnes) {
    expect_same(check, positions, trial_.subject.run(picked(tokens_, positions), scratch));
  }

  // `positions` says where each result's token stood in the first batch.
  void expect_same(const std::string& check, const Positions& positions, const Results& results) {
    Verdict verdict("bits " + check);
    for (std::int64_t i = 0; i < std::ssize(positions); ++i) {
      if (positions[i] == kStranger) continue;
      verdict.compare(i, tokens_[positions[i]], all_values(results[i]), all_values(trial_.results[positions[i]]));
    }
    const std::string report = verdict.report();
    if (report.empty()) return;
    if (report_.empty()) {
      report_ = report;
    } else {
      others_ += text(" {};", check);
    }
  }

  const Trial& trial_;
  const Tokens& tokens_;
  std::int64_t count_;
  Tensors dice_;
  std::string report_;  // of the first check that failed
  std::string others_;
};

}  // namespace

std::string check_invariance(const Trial& trial) { return Invariance(trial).check(); }

}  // namespace moiety::test
