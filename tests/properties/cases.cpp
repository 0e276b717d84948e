#include "properties/cases.hpp"

#include <cstdlib>

#include "backends/backends.hpp"

namespace moiety::test {

std::vector<Scenario> all_scenarios() {
  std::vector<Scenario> scenarios = directed_scenarios();
  const char* wanted = std::getenv("MOIETY_RANDOM_SCENARIOS");
  const int count = wanted == nullptr ? 40 : std::atoi(wanted);
  for (int seed = 1; seed <= count; ++seed) scenarios.push_back(random_scenario(seed));
  for (int seed = 1; seed <= count / 2; ++seed) scenarios.push_back(random_quantized_scenario(seed));
  return scenarios;
}

std::vector<Case> cases_of(const std::vector<Scenario>& scenarios) {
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

void check_on(const Engine& engine, const Scenario& scenario, const std::function<std::string()>& check) {
  const IsaCap cap(engine);
  const ScopedVariable shared_kb("MOIETY_CUDA_SHARED_KB", engine.shared_kb);
  const ScopedVariable path("MOIETY_CUDA_PATH", engine.path);
  std::string report;
  try {
    report = check();
  } catch (const std::exception& error) {
    report = std::string("  it threw: ") + error.what();
  }
  if (!report.empty() || testing::Test::HasFailure()) ADD_FAILURE() << describe(scenario) << "\n" << report;
}

}  // namespace moiety::test
