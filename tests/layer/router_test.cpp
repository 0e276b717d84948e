// Every router against values worked out from its definition.
#include <cmath>
#include <set>

#include "layer/scene.hpp"

namespace moiety::test {
namespace {

using Values = std::vector<float>;
using Ids = std::vector<std::int64_t>;

class RouterTest : public BackendTest {
 protected:
  // Routes one token twice: from given logits, and from an input that an identity router turns into the same.
  std::array<Routing, 2> route(const RouterConfig& config, int top_k, const Values& logits) {
    const std::int64_t experts = std::ssize(logits);
    LayerWeights weights = random_layer(tensors, {.experts = experts, .hidden = experts, .width = 8});
    weights.router = {tensors.filled(DType::kF32, {experts, experts}, 0), bias, selection_bias, {}, expert_scale};
    for (std::int64_t i = 0; i < experts; ++i) fill(weights.router.weight.select(0, i).select(0, i), 1);
    LayerRig& rig = rigs_.emplace_back(backend(), LayerConfig{config, {.top_k = top_k}}, weights);
    const TensorView row = tensors.floats({1, experts}, logits);
    return {rig.route({.input = tensors.random(DType::kF32, {1, experts}), .router_logits = row}),
            rig.route({.input = row})};
  }

  void expect_routing(const RouterConfig& config, const Values& logits, const Ids& ids, const Values& weights) {
    for (const Routing& routing : route(config, static_cast<int>(ids.size()), logits)) {
      EXPECT_EQ(ids_of(routing.ids), ids);
      EXPECT_TRUE(near(routing.weights, weights, 1e-4));
    }
  }

  TensorView vector(const Values& values) { return tensors.floats({std::ssize(values)}, values); }

  TensorView bias;
  TensorView selection_bias;
  TensorView expert_scale;

 private:
  std::vector<LayerRig> rigs_;
};

// Logits whose exponentials are these: softmax gives v / sum, and sigmoid v / (1 + v).
Values logs(Values values) {
  for (float& value : values) value = std::log(value);
  return values;
}

TEST_P(RouterTest, SoftmaxThenTopK) { expect_routing({}, logs({1, 4, 2, 3}), {1, 3}, {0.4, 0.3}); }

TEST_P(RouterTest, SoftmaxTopKAndRenormalize) {
  expect_routing({.renormalize = true}, logs({1, 4, 2, 3}), {1, 3}, {4. / 7, 3. / 7});
}

TEST_P(RouterTest, TopKThenSoftmax) {
  expect_routing({.scoring = Scoring::kTopKSoftmax}, logs({1, 4, 2, 3}), {1, 3}, {4. / 7, 3. / 7});
}

TEST_P(RouterTest, TopOneSigmoid) { expect_routing({.scoring = Scoring::kSigmoid}, logs({1, 4, 2, 3}), {1}, {0.8}); }

TEST_P(RouterTest, SqrtSoftplus) {
  expect_routing({.scoring = Scoring::kSqrtSoftplus}, {-3, 100, 0, -1}, {1, 2}, {10, std::sqrt(std::log(2.0F))});
}

TEST_P(RouterTest, ExpertScalesComeAfterRenormalizingAndChooseNothing) {
  expert_scale = vector({100, 2, 100, 0.5});
  expect_routing({.renormalize = true}, logs({1, 4, 2, 3}), {1, 3}, {8. / 7, 1.5 / 7});
}

TEST_P(RouterTest, PlainTopK) { expect_routing({.scoring = Scoring::kPlain}, {-3, -1, 2, -2}, {2, 1}, {2, -1}); }

TEST_P(RouterTest, DeepSeekV2RanksGroupsByTheirBest) {
  expect_routing({.groups = 3, .top_groups = 1}, logs({5, 5, 1, 6, 2, 1}), {3, 2}, {0.3, 0.05});
}

TEST_P(RouterTest, DeepSeekV3RanksGroupsByTheirTopTwoAndLeavesTheBiasOutOfTheWeights) {
  // Scores 0.9 0.1 0.1 | 0.5 0.6 0.2, and with the bias 0.9 0.1 0.1 | 0.5 0.6 0.7.
  selection_bias = vector({0, 0, 0, 0, 0, 0.5});
  expect_routing({Scoring::kSigmoid, true, 2, 1, GroupScore::kTopTwoSum}, logs({9, 1. / 9, 1. / 9, 1, 1.5, 0.25}),
                 {5, 4}, {0.25, 0.75});
}

TEST_P(RouterTest, SparseMixerSharesWeightWithCloseLogitsOnly) {
  // Within 2 * 0.01 * 4 of 4 lies only 3.9375; within 2 * 0.01 * 3.9375 of that, only 3.875.
  const float weight = 1 / (1 + std::exp(-0.0625F));
  expect_routing({.scoring = Scoring::kSparseMixer}, {3.875, 4, -4, 3.9375}, {1, 3}, {weight, weight});
  expect_routing({.scoring = Scoring::kSparseMixer}, {1, 2, 3, 4}, {3, 2}, {1, 1});
}

TEST_P(RouterTest, TheBiasIsAddedAfterTheSoftCap) {
  bias = vector({0, 3, 0});
  expect_routing({.scoring = Scoring::kPlain, .soft_cap = 2}, {50, 0, 1}, {1, 0, 2}, {3, 2, 2 * std::tanh(0.5F)});
}

TEST_P(RouterTest, TiesGoToTheLowerId) {
  expect_routing({}, logs({1, 3, 3, 3}), {1, 2}, {0.3, 0.3});
  expect_routing({.scoring = Scoring::kPlain, .groups = 3, .top_groups = 1}, {0, 1, 1, 2, 2, 1}, {3, 2}, {2, 1});
}

TEST_P(RouterTest, ScoresThatSaturateOrUnderflowDoNotTie) {
  expect_routing({.scoring = Scoring::kSigmoid}, {50, 60, 70, 0}, {2, 1}, {1, 1});
  expect_routing({}, {-3000, -2000, 0, -1000}, {2, 3}, {1, 0});
}

TEST_P(RouterTest, RenormalizingZerosGivesZeros) {
  expect_routing({.scoring = Scoring::kSigmoid, .renormalize = true}, Values(8, -120), {0, 1}, {0, 0});
  expect_routing({.scoring = Scoring::kPlain, .renormalize = true}, {1, -1, -2}, {0, 1}, {0, 0});
}

TEST_P(RouterTest, ExcludedGroupsLoseToNegativeScores) {
  selection_bias = vector({-1, -1.1, -1.2, -1.3, -2, -2, -2, -2});
  expect_routing({Scoring::kSigmoid, false, 2, 1, GroupScore::kTopTwoSum}, Values(8, 0), {0, 1}, {0.5, 0.5});
}

TEST_P(RouterTest, MaskedLogitsAreChosenLast) {
  const Routing routing = route({}, 3, {-INFINITY, 0, -INFINITY, 0})[0];
  EXPECT_EQ(ids_of(routing.ids), (Ids{1, 3, 0}));
  EXPECT_TRUE(near(routing.weights, {0.5, 0.5, 0}, 1e-4));
}

TEST_P(RouterTest, NonFiniteLogitsGetDistinctValidIds) {
  const RouterConfig configs[] = {{},
                                  {.scoring = Scoring::kTopKSoftmax},
                                  {.scoring = Scoring::kSparseMixer},
                                  {Scoring::kSigmoid, true, 4, 2, GroupScore::kTopTwoSum}};
  for (const RouterConfig& config : configs) {
    for (const Values& logits : {Values(8, NAN), Values(8, -INFINITY), Values{1, NAN, INFINITY, 0, NAN, 2, 3, NAN}}) {
      for (const Routing& routing : route(config, 4, logits)) {
        const Ids ids = ids_of(routing.ids);
        const std::set<std::int64_t> distinct(ids.begin(), ids.end());
        EXPECT_TRUE(distinct.size() == 4 && *distinct.begin() >= 0 && *distinct.rbegin() < 8)
            << testing::PrintToString(ids);
      }
    }
  }
}

TEST_P(RouterTest, TakesTheBest32Of1024) {
  Values logits(kMaxExperts);
  Ids ids(kMaxTopK);
  Values weights(kMaxTopK);
  for (int place = 0; place < kMaxExperts; ++place) {
    const int expert = place * 37 % kMaxExperts;
    logits[expert] = 1024 - place;
    if (place < kMaxTopK) std::tie(ids[place], weights[place]) = std::pair(expert, logits[expert]);
  }
  expect_routing({.scoring = Scoring::kPlain}, logits, ids, weights);
}

MOIETY_ON_EVERY_BACKEND(RouterTest);

}  // namespace
}  // namespace moiety::test
