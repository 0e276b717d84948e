// Each option of the experts: on numbers small enough to follow, then at size with adapters.
#include "layer/scene.hpp"

namespace moiety::test {
namespace {

using Values = std::vector<float>;

// H = I = 1 and x = 1. With ReLU squared, expert 0 gives 1 * 2 * 1 = 2 and expert 1 gives 4 * 3 * 0.5 = 6.
class ScalarExperts : public BackendTest {
 protected:
  Projection scalars(const Values& values) {
    return {tensors.floats({std::ssize(values), 1, 1}, values, DType::kBF16)};
  }

  testing::AssertionResult gives(const Values& expected) {
    ExpertsRig rig(backend(), config, weights);
    Batch call = batch;
    if (adapter[Target::kUp].defined()) call.adapters.ids = tensors.ids({1}, {rig.experts.adapters().load(adapter)});
    return near(rig.run(call), expected, backend() == "reference" ? 1e-5 : 0.01);
  }

  // Of one expert whose `down` is 1. Without `gate` it has none.
  testing::AssertionResult activates(const Activation& activation, std::optional<float> gate, float up,
                                     float expected) {
    config = {.top_k = 1, .activation = activation};
    weights.routed = {gate ? scalars({*gate}) : Projection(), scalars({up}), scalars({1})};
    batch.routing = {tensors.ids({1, 1}, {0}), tensors.floats({1, 1}, {1})};
    return gives({expected});
  }

  ExpertsConfig config{.top_k = 2, .activation = {ActivationKind::kRelu2}};
  LayerWeights weights{.routed = {scalars({1, 2}), scalars({2, 3}), scalars({1, 0.5})}};
  Adapter adapter;
  Batch batch{.input = tensors.floats({1, 1}, {1}),
              .routing = {tensors.ids({1, 2}, {1, 0}), tensors.floats({1, 2}, {0.5, 0.25})}};
};

TEST_P(ScalarExperts, Activations) {
  // torch's values at -2.5 and 1.5.
  const std::pair<ActivationKind, std::array<float, 2>> table[] = {
      {ActivationKind::kSilu, {-0.18964545, 1.22636171}},
      {ActivationKind::kGelu, {-0.01552416, 1.39978920}},
      {ActivationKind::kGeluTanh, {-0.01508427, 1.39957158}},
      {ActivationKind::kRelu2, {0, 2.25}}};
  for (const auto& [kind, values] : table) {
    EXPECT_TRUE(activates({kind}, {}, -2.5, values[0]));
    EXPECT_TRUE(activates({kind}, {}, 1.5, values[1]));
    EXPECT_TRUE(activates({kind}, -2.5, 3, 3 * values[0]));
    EXPECT_TRUE(activates({kind}, 1.5, -2, -2 * values[1]));
  }
}

TEST_P(ScalarExperts, TheClampHoldsWithAndWithoutAnAdapter) {
  EXPECT_TRUE(activates({.limit = 10}, 20, -30, -99.99546));
  EXPECT_TRUE(activates({.limit = 10}, {}, 20, 9.999546));
  adapter[Target::kUp] = {scalars({1}).weight, scalars({-32}).weight};
  EXPECT_TRUE(activates({.limit = 10}, 20, 2, -99.99546));
}

TEST_P(ScalarExperts, GptOssSwiGlu) {
  const Activation activation{.alpha = 1.702, .limit = 7, .up_offset = 1};
  EXPECT_TRUE(activates(activation, 1, 2, 2.5373873));    // sigmoid(1.702) * (2 + 1)
  EXPECT_TRUE(activates(activation, 9, -9, -41.999719));  // 7 * sigmoid(1.702 * 7) * (-7 + 1)
}

TEST_P(ScalarExperts, WeightsScaleTheOutputs) { EXPECT_TRUE(gives({0.5 * 6 + 0.25 * 2})); }

TEST_P(ScalarExperts, WeightsScaleTheDownBiasToo) {
  weights.routed.gate.bias = tensors.floats({2, 1}, {2, -1});
  weights.routed.up.bias = tensors.floats({2, 1}, {-1, 1});
  weights.routed.down.bias = tensors.floats({2, 1}, {3, 8});
  EXPECT_TRUE(gives({0.5 * (1 * 4 * 0.5 + 8) + 0.25 * (9 * 1 * 1 + 3)}));
}

TEST_P(ScalarExperts, WeightOnInputReachesTheAdapterButNotTheBias) {
  config.weight_on_input = true;
  EXPECT_TRUE(gives({1 * 1.5 * 0.5 + 0.0625 * 0.5 * 1}));
  weights.routed.up.bias = tensors.floats({2, 1}, {1, 1});
  adapter[Target::kUp] = {scalars({2}).weight, scalars({4}).weight, 0.5};
  EXPECT_TRUE(gives({1 * (1.5 + 1 + 2) * 0.5 + 0.0625 * (0.5 + 1 + 1) * 1}));
}

TEST_P(ScalarExperts, TheScalingFactorSparesTheSharedExpert) {
  config.routed_scaling_factor = 2;
  weights.shared = {scalars({2}), scalars({5}), scalars({1})};
  EXPECT_TRUE(gives({2 * 3.5 + 20}));
  batch.shared_weights = tensors.floats({1}, {0.25});
  EXPECT_TRUE(gives({2 * 3.5 + 0.25 * 20}));
}

TEST_P(ScalarExperts, NoCombineGivesTheTermsOfTheSum) {
  config.no_combine = true;
  config.routed_scaling_factor = 2;
  EXPECT_TRUE(gives({6, 1}));
  batch.routing.ids = tensors.ids({1, 2}, {-1, 0});
  EXPECT_TRUE(gives({0, 1}));
}

TEST_P(ScalarExperts, AnExpertMapRenamesAndDropsExperts) {
  batch.routing.ids = tensors.ids({1, 2}, {3, 1}, DType::kI64);
  batch.expert_map = tensors.ids({4}, {1, -1, -1, 0});
  EXPECT_TRUE(gives({0.5 * 2}));
}

MOIETY_ON_EVERY_BACKEND(ScalarExperts);

class OptionsAtSize : public SceneTest {
 protected:
  void expect_fused_and_hooked_like_reference() {
    const std::vector<Adapter> adapters{make_adapter(8), make_adapter(20)};
    for (const bool as_hooks : {false, true}) {
      SCOPED_TRACE(as_hooks ? "adapters as hooks" : "fused adapters");
      options.adapters_as_hooks = as_hooks;
      expect_like_reference(adapters);
    }
  }
};

TEST_P(OptionsAtSize, Plain) { expect_fused_and_hooked_like_reference(); }

TEST_P(OptionsAtSize, BiasesAndClampInHalfPrecision) {
  config.activation = {.alpha = 1.702, .limit = 1.5, .up_offset = 1};
  set_scene({.dtype = DType::kF16, .biased = true});
  expect_fused_and_hooked_like_reference();
}

TEST_P(OptionsAtSize, UngatedWithAWiderSharedExpert) {
  config.activation.kind = ActivationKind::kRelu2;
  config.routed_scaling_factor = 2.5;
  set_scene({.gated = false, .biased = true, .shared_width = 200});
  batch.shared_weights = tensors.random(DType::kBF16, {16});
  expect_fused_and_hooked_like_reference();
}

TEST_P(OptionsAtSize, WeightOnInputWithANarrowerSharedExpert) {
  config.weight_on_input = true;
  set_scene({.shared_width = 40});
  expect_fused_and_hooked_like_reference();
}

TEST_P(OptionsAtSize, NoCombineAtAwkwardSizes) {
  config = {.top_k = 3, .activation = {ActivationKind::kGeluTanh}, .no_combine = true};
  set_scene({.experts = 5, .hidden = 77, .width = 51});
  expect_fused_and_hooked_like_reference();
}

TEST_P(OptionsAtSize, AnExpertMap) {
  batch.expert_map = tensors.ids({12}, {7, 6, -1, 5, 4, -1, 3, 2, -1, 1, 0, -1}, DType::kI64);
  batch.routing = random_routing(tensors, 16, 2, 12);
  expect_fused_and_hooked_like_reference();
}

TEST_P(OptionsAtSize, TransposedAndInterleavedWeights) {
  const TensorView gate_up = tensors.random(DType::kBF16, {8, 256, 256}, 1. / 16).transpose(1, 2);
  weights.routed.gate.weight = gate_up.slice(1, 0, 128, 2);
  weights.routed.up.weight = gate_up.slice(1, 1, 128, 2);
  weights.routed.down.weight = tensors.random(DType::kBF16, {8, 128, 256}, 1. / 11).transpose(1, 2);
  expect_fused_and_hooked_like_reference();
}

TEST_P(OptionsAtSize, StridedInputAndRouting) {
  batch.input = tensors.random(DType::kF32, {256, 33}).transpose(0, 1).slice(0, 1, 16, 2);
  batch.routing = {tensors.clone(batch.routing.ids.transpose(0, 1), DType::kI64).transpose(0, 1),
                   tensors.floats({2}, {0.75, 0.5}, DType::kF16).repeat(0, 16)};
  expect_fused_and_hooked_like_reference();
}

MOIETY_ON_EVERY_BACKEND(OptionsAtSize);

}  // namespace
}  // namespace moiety::test
