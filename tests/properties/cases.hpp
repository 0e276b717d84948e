// Which scenarios run on which engines.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include "properties/engine.hpp"
#include "properties/scenario.hpp"

namespace moiety::test {

struct Case {
  Engine engine;
  Scenario scenario;
};

inline std::ostream& operator<<(std::ostream& out, const Case& tested) {
  return out << "seed " << tested.scenario.seed;
}
inline std::string name_of_case(const testing::TestParamInfo<Case>& info) {
  return info.param.engine.name() + "_" + info.param.scenario.name;
}

/// The directed ones, and then the random ones.
std::vector<Scenario> all_scenarios();
/// Each scenario on every engine that takes it.
std::vector<Case> cases_of(const std::vector<Scenario>& scenarios);
/// Runs `check` with the engine's variables set. It fails the test if that throws or returns a report.
void check_on(const Engine& engine, const Scenario& scenario, const std::function<std::string()>& check);

}  // namespace moiety::test
