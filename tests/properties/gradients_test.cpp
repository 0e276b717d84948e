// Holds every fast back end's gradients to the reference's. The names are as in properties_test.cpp, in the suite
// Differentiates.
#include "properties/gradients.hpp"

#include <gtest/gtest.h>

#include <memory>

#include "properties/cases.hpp"

namespace moiety::test {
namespace {

// Several tiles for each expert and adapter, and several blocks along each axis.
void add_long_batches(std::vector<Scenario>& all) {
  const Sizes sizes{.experts = 3, .hidden = 520, .width = 328};
  all.push_back({.name = "trained_one_adapter", .tokens = 1300, .sizes = sizes, .ranks = {16}});
  all.push_back({.name = "trained_eight_adapters",
                 .tokens = 1300,
                 .sizes = sizes,
                 .ranks = {16, 16, 8, 32, 16, 64, 4, 16},
                 .factoring = Factoring::kMixed,
                 .output_dtype = DType::kBF16});
  all.push_back({.name = "trained_like_gpt_oss",
                 .tokens = 700,
                 .sizes = {.experts = 4, .hidden = 352, .width = 352, .biased = true},
                 .config = {2, {ActivationKind::kSilu, 1.702F, 1.5F, 1}},
                 .ranks = {16},
                 .factoring = Factoring::kSharedA,
                 .by_request = true,
                 .codings = {coding_called("mxfp4")}});
  all.push_back({.name = "trained_many_packed_experts",
                 .tokens = 900,
                 .sizes = {.experts = 70, .hidden = 128, .width = 128},
                 .config = {4},
                 .ranks = {16, 8},
                 .routes = Routes::kSkewed,
                 .codings = {coding_called("int4")}});
}

// The reference is slow at these, and they take no path of the CPU that the others miss. A few codings stay, as their
// rows150 span two of its blocks.
bool is_only_for_gpus(const std::string& name) {
  for (const char* slow :
       {"input_beyond_l2", "most_bins", "large", "rows700", "trained_one_adapter", "trained_like_gpt_oss"}) {
    if (name == slow) return true;
  }
  return name.ends_with("_rows150") && name != "int8_rows150" && name != "int4_zeros_rows150" &&
         name != "nvfp4_rows150";
}

std::vector<Case> gradient_cases() {
  std::vector<Scenario> scenarios = all_scenarios();
  const auto is_hooked = [](const Scenario& each) {
    return each.adapters_as_hooks || each.after_gate_up || each.after_down;
  };
  std::erase_if(scenarios,
                [&](const Scenario& each) { return each.directed && is_hooked(each) && each.codings.empty(); });
  for (Scenario& each : scenarios)
    each.adapters_as_hooks = each.after_gate_up = each.after_down = each.in_place = false;
  add_long_batches(scenarios);
  std::vector<Case> cases = cases_of(scenarios);
  std::erase_if(cases,
                [](const Case& each) { return each.engine.isa != nullptr && is_only_for_gpus(each.scenario.name); });
  return cases;
}

// A scenario's engines run one after another, and share this.
struct Differentiated {
  explicit Differentiated(const Scenario& scenario) : sample(scenario), expected(sample) {}

  Sample sample;
  ExpectedGradients expected;
};

class Differentiates : public testing::TestWithParam<Case> {
 protected:
  static void TearDownTestSuite() { last_.reset(); }

  static Differentiated& prepared(const Scenario& scenario) {
    if (!last_ || last_->sample.scenario.name != scenario.name) last_ = std::make_unique<Differentiated>(scenario);
    return *last_;
  }

 private:
  static inline std::unique_ptr<Differentiated> last_;
};

TEST_P(Differentiates, AsTheReference) {
  const Engine& engine = GetParam().engine;
  const Scenario& scenario = GetParam().scenario;
  if (!engine.available()) GTEST_SKIP() << "this machine cannot run " << engine.name();
  check_on(engine, scenario, [&] {
    auto& [sample, expected] = prepared(scenario);
    return check_gradients(engine, sample, expected);
  });
}

INSTANTIATE_TEST_SUITE_P(, Differentiates, testing::ValuesIn(gradient_cases()), name_of_case);

}  // namespace
}  // namespace moiety::test
