// Holds every fast back end to the reference, and to the same bits for a token in any batch.
// A test's name is its engine's and then its scenario's, such as cuda_rows24 or cpu_avx2_random7.
// MOIETY_RANDOM_SCENARIOS sets how many random ones there are. Half as many again are quantised.
#include <gtest/gtest.h>

#include <algorithm>
#include <memory>

#include "backends/backends.hpp"
#include "properties/cases.hpp"
#include "properties/checks.hpp"

namespace moiety::test {
namespace {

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
  check_on(engine, scenario, [&] {
    auto& [sample, reference] = prepared;
    Subject subject(sample, engine.backend);
    const Trial trial{engine, sample, subject, subject.run(sample.tokens)};
    const std::string report = check_accuracy(trial, reference);
    return report + check_invariance(trial);
  });
}

TEST_P(Properties, Hold) {
  const auto& [engine, scenario] = GetParam();
  if (!engine.available()) GTEST_SKIP() << "this machine cannot run " << engine.name();
  check(engine, scenario, prepared(scenario));
}

// Calls that a forced path does not accept go to the last one, so a path that accepts none would pass every scenario.
TEST(Paths, EachTakesCallsOfSomeScenario_cuda) {
  if (!Engine{"cuda"}.available()) GTEST_SKIP() << "this machine has no usable GPU";
  const std::vector<Case> cases = cases_of(all_scenarios());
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

INSTANTIATE_TEST_SUITE_P(, Properties, testing::ValuesIn(cases_of(all_scenarios())), name_of_case);

}  // namespace
}  // namespace moiety::test
