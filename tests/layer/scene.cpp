#include "layer/scene.hpp"

#include <cmath>

namespace moiety::test {

void SceneTest::set_scene(const Sizes& sizes, std::int64_t tokens) {
  weights = random_layer(tensors, sizes);
  batch = {.input = tensors.random(sizes.dtype, {tokens, sizes.hidden}),
           .routing = random_routing(tensors, tokens, config.top_k, sizes.experts)};
}

AdapterChoice SceneTest::in_turn(const std::vector<std::int64_t>& ids) {
  std::vector<std::int64_t> values(batch.input.shape[0]);
  for (std::size_t token = 0; token < values.size(); ++token) values[token] = ids[token % ids.size()];
  return {.ids = tensors.ids({batch.input.shape[0]}, values)};
}

Batch SceneTest::using_adapters(const std::vector<std::int64_t>& ids) {
  Batch adapted = batch;
  adapted.adapters = in_turn(ids);
  return adapted;
}

void SceneTest::expect_like_reference(const std::vector<Adapter>& adapters) {
  ExpertsRig rig = make_rig();
  ExpertsRig reference("reference", config, weights);
  std::vector<std::int64_t> ids;
  for (const Adapter& adapter : adapters) {
    ids.push_back(rig.experts.adapters().load(adapter));
    reference.experts.adapters().load(adapter);
  }
  ids.push_back(-1);
  const Batch adapted = using_adapters(ids);
  const TensorView actual = rig.run(adapted);
  const TensorView actual_base = rig.run(batch);
  const TensorView expected = reference.run(adapted);
  const TensorView expected_base = reference.run(batch);
  EXPECT_LE(token_error(actual, expected), kTolerance);
  EXPECT_LE(effect_error(actual, actual_base, expected, expected_base), kEffectTolerance);
  EXPECT_GT(token_error(actual, actual_base), 5 * kTolerance) << "the adapters do next to nothing";
}

testing::AssertionResult near(const TensorView& actual, const std::vector<float>& expected, double relative_error) {
  const std::vector<float> values = values_of(actual);
  const auto close = [&](float value, float wanted) {
    return std::abs(value - wanted) <= relative_error * std::abs(wanted);
  };
  if (std::equal(values.begin(), values.end(), expected.begin(), expected.end(), close)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "got " << testing::PrintToString(values) << ", expected "
                                     << testing::PrintToString(expected);
}

}  // namespace moiety::test
