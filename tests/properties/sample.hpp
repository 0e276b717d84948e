// A scenario's values, on the host and in their plainest layout.
#pragma once

#include <cstdint>
#include <vector>

#include "properties/scenario.hpp"

namespace moiety::test {

/// Everything that its output may depend on. Its floats are exact in the scenario's types.
struct Token {
  std::vector<float> input;
  std::vector<std::int64_t> experts;  ///< empty if the router is to choose
  std::vector<float> weights;
  std::int64_t adapter = -1;
  float shared_weight = 1;
};

using Tokens = std::vector<Token>;

struct Sample {
  explicit Sample(const Scenario& scenario);

  Scenario scenario;
  Tensors tensors;
  LayerWeights weights;
  std::vector<Adapter> adapters;
  TensorView expert_map;
  TensorView enabled;
  TensorView ranks;
  Tokens tokens;
  Tokens strangers;  ///< as many others, drawn alike
};

}  // namespace moiety::test
