// Holds every fast back end to the reference, and to the same bits for a token in any batch.
// A test's name is its engine's and then its scenario's, such as cuda_rows24 or cpu_avx2_random7.
// MOIETY_RANDOM_SCENARIOS sets how many random ones there are. Half as many again are quantised.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <ostream>

#include "backends/backends.hpp"
#include "properties/checks.hpp"

namespace moiety::test {
namespace {

struct Case {
  Engine engine;
  Scenario scenario;
};

std::ostream& operator<<(std::ostream& out, const Case& tested) { return out << "seed " << tested.scenario.seed; }

std::vector<Case> all_cases() {
  std::vector<Scenario> scenarios = directed_scenarios();
  const char* wanted = std::getenv("MOIETY_RANDOM_SCENARIOS");
  const int count = wanted == nullptr ? 40 : std::atoi(wanted);
  for (int seed = 1; seed <= count; ++seed) scenarios.push_back(random_scenario(seed));
  for (int seed = 1; seed <= count / 2; ++seed) scenarios.push_back(random_quantized_scenario(seed));

  std::vector<Case> cases;
  for (const Scenario& scenario : scenarios) {
    for (const Engine& engine : cpu_engines()) cases.push_back({engine, scenario});
    if (!suits_gpu(scenario.codings) || scenario.sizes.dtype == DType::kF32) continue;
    for (const char* backend : {"cuda", "cuda-sm80"}) cases.push_back({{backend}, scenario});
    for (const std::string& path : cuda_path_names()) cases.push_back({{.backend = "cuda", .path = path}, scenario});
    if (scenario.name == "most_bins") continue;  // a small GPU refuses that many
    cases.push_back({{.backend = "cuda-sm80", .shared_kb = "99"}, scenario});
  }
  return cases;
}

// A scenario's engines run one after another, and share this.
struct Prepared {
  explicit Prepared(const Scenario& scenario) : sample(scenario), reference(sample, "reference") {}

  Sample sample;
  Subject reference;
};

class Properties : public testing::TestWithParam<Case> {
 protected:
  static void TearDownTestSuite() { last_.reset(); }

  static Prepared& prepared(const Scenario& scenario) {
    if (!last_ || last_->sample.scenario.name != scenario.name) last_ = std::make_unique<Prepared>(scenario);
    return *last_;
  }

 private:
  static inline std::unique_ptr<Prepared> last_;
};

void check(const Engine& engine, const Scenario& scenario, Prepared& prepared) {
  const IsaCap cap(engine);
  const ScopedVariable shared_kb("MOIETY_CUDA_SHARED_KB", engine.shared_kb);
  const ScopedVariable path("MOIETY_CUDA_PATH", engine.path);
  std::string report;
  try {
    auto& [sample, reference] = prepared;
    Subject subject(sample, engine.backend);
    const Trial trial{engine, sample, subject, subject.run(sample.tokens)};
    report += check_accuracy(trial, reference);
    report += check_invariance(trial);
  } catch (const std::exception& error) {
    report += std::string("  it threw: ") + error.what();
  }
  if (!report.empty() || testing::Test::HasFailure()) ADD_FAILURE() << describe(scenario) << "\n" << report;
}

TEST_P(Properties, Hold) {
  const auto& [engine, scenario] = GetParam();
  if (!engine.available()) GTEST_SKIP() << "this machine cannot run " << engine.name();
  check(engine, scenario, prepared(scenario));
}

// Calls that a forced path does not accept go to the last one, so a path that accepts none would pass every scenario.
TEST(Paths, EachTakesCallsOfSomeScenario_cuda) {
  if (!Engine{"cuda"}.available()) GTEST_SKIP() << "this machine has no usable GPU";
  const std::vector<Case> cases = all_cases();
  for (const std::string& path : cuda_path_names()) {
    const auto takes_calls = [&](const Case& tested) {
      if (tested.engine.path != path || !tested.engine.available()) return false;
      const std::int64_t before = cuda_forced_path_calls();
      Prepared prepared(tested.scenario);
      check(tested.engine, tested.scenario, prepared);
      return cuda_forced_path_calls() > before;
    };
    EXPECT_TRUE(std::ranges::any_of(cases, takes_calls)) << path;
  }
}

INSTANTIATE_TEST_SUITE_P(, Properties, testing::ValuesIn(all_cases()),
                         [](const auto& info) { return info.param.engine.name() + "_" + info.param.scenario.name; });

}  // namespace
}  // namespace moiety::test
