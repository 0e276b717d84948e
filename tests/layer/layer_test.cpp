// How a layer joins its router, its experts and its latent projections.
#include <cmath>

#include "layer/scene.hpp"

namespace moiety::test {
namespace {

using Values = std::vector<float>;

// x W^T + bias, for a matrix W.
TensorView linear(Tensors& tensors, const TensorView& x, const TensorView& weight, const TensorView& bias = {}) {
  const Values xs = values_of(x);
  const Values ws = values_of(weight);
  const std::int64_t tokens = x.shape[0];
  const std::int64_t out = weight.shape[0];
  const std::int64_t in = weight.shape[1];
  Values y = bias.defined() ? values_of(bias.repeat(0, tokens)) : Values(tokens * out);
  for (std::int64_t i = 0; i < tokens * out; ++i) {
    for (std::int64_t j = 0; j < in; ++j) y[i] += xs[i / out * in + j] * ws[i % out * in + j];
  }
  return tensors.floats({tokens, out}, y);
}

TensorView sum(Tensors& tensors, const TensorView& first, const TensorView& second, float second_scale = 1) {
  Values values = values_of(first);
  const Values more = values_of(second);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] += second_scale * more[i];
  return tensors.floats(shape_of(first), values);
}

// W + scale * B A for every matrix, in f32.
LayerWeights merged(Tensors& tensors, LayerWeights weights, const Adapter& adapter) {
  const std::pair<Target, TensorView&> matrices[] = {
      {Target::kGate, weights.routed.gate.weight},   {Target::kUp, weights.routed.up.weight},
      {Target::kDown, weights.routed.down.weight},   {Target::kSharedGate, weights.shared.gate.weight},
      {Target::kSharedUp, weights.shared.up.weight}, {Target::kSharedDown, weights.shared.down.weight},
      {Target::kRouter, weights.router.weight},      {Target::kSharedExpertGate, weights.router.shared_gate},
      {Target::kLatentIn, weights.latent_in.weight}, {Target::kLatentOut, weights.latent_out.weight}};
  for (const auto& [target, weight] : matrices) {
    weight = tensors.clone(weight, DType::kF32);
    const Lora& lora = adapter[target];
    const TensorView stack = weight.ndim == 2 ? weight.repeat(0) : weight;
    for (std::int64_t expert = 0; lora.defined() && expert < stack.shape[0]; ++expert) {
      const TensorView update = linear(tensors, lora.b.select(0, expert), lora.a.select(0, expert).transpose(0, 1));
      copy(stack.select(0, expert), sum(tensors, stack.select(0, expert), update, lora.scale));
    }
  }
  return weights;
}

using WholeLayer = SceneTest;

TEST_P(WholeLayer, AnAdapterOnEachTargetActsAsIfMergedIntoIt) {
  config.top_k = 4;  // every expert, so that rounding cannot change the choice
  config.routed_scaling_factor = 2;
  set_scene(
      {.experts = 4, .hidden = 48, .width = 32, .biased = true, .shared_width = 24, .shared_gate = true, .latent = 40});
  const LayerConfig layer_config{{}, config};
  LayerRig base("reference", layer_config, weights);
  const TensorView expected_base = base.run({batch.input});
  for (const bool as_hooks : {false, true}) {
    options.adapters_as_hooks = as_hooks;
    LayerRig rig = make_layer();
    const TensorView actual_base = rig.run({batch.input});
    for (int index = 0; index < kTargets; ++index) {
      const auto target = static_cast<Target>(index);
      SCOPED_TRACE(std::string(name_of(target)) + (as_hooks ? " as hooks" : " fused"));
      Adapter adapter = make_layer_adapter(4, {target});
      adapter[target].scale = 1;
      const TensorView actual = rig.run({batch.input, in_turn({rig.layer.adapters().load(adapter)})});
      LayerRig reference("reference", layer_config, merged(tensors, weights, adapter));
      const TensorView expected = reference.run({batch.input});
      EXPECT_LE(token_error(actual, expected), backend() == "reference" ? 1e-5 : kTolerance);
      // Over the whole batch, since a gate's effect on one token may be next to nothing.
      EXPECT_LE(effect_error(actual.repeat(0), actual_base.repeat(0), expected.repeat(0), expected_base.repeat(0)),
                kEffectTolerance);
    }
  }
}

TEST_P(WholeLayer, LatentProjectionsWrapTheRoutedExpertsOnly) {
  config.activation.kind = ActivationKind::kRelu2;
  config.routed_scaling_factor = 2;
  set_scene({.gated = false, .biased = true, .shared_width = 72, .latent = 64});
  const auto project = [&](const Projection& projection, const TensorView& x) {
    return linear(tensors, x, projection.weight.select(0, 0), projection.bias.select(0, 0));
  };
  ExpertsRig routed("reference", config, {.routed = weights.routed});
  const TensorView routed_part =
      project(weights.latent_out, routed.run({project(weights.latent_in, batch.input), batch.routing}));
  ExpertsRig shared("reference", {.top_k = 1, .activation = config.activation}, {.routed = weights.shared});
  const TensorView shared_part =
      shared.run({batch.input, {tensors.random_ids({16, 1}, 0, 0), tensors.filled(DType::kF32, {16, 1}, 1)}});

  const LayerBatch replayed{.input = batch.input, .replay = batch.routing};
  EXPECT_LE(token_error(make_layer().run(replayed), sum(tensors, routed_part, shared_part)), kTolerance);
  weights.shared = {};
  EXPECT_LE(token_error(make_layer().run(replayed), routed_part), kTolerance);
}

TEST_P(WholeLayer, TheSharedGateAppliesUnderReplayToo) {
  set_scene({.shared_width = 64, .shared_gate = true});
  Values gates = values_of(linear(tensors, batch.input, weights.router.shared_gate));
  for (float& gate : gates) gate = 1 / (1 + std::exp(-gate));
  batch.shared_weights = tensors.floats({16}, gates);
  EXPECT_LE(token_error(make_layer().run({.input = batch.input, .replay = batch.routing}),
                        ExpertsRig("reference", config, weights).run(batch)),
            kTolerance);
}

TEST_P(WholeLayer, GivenLogitsStandForTheRoutersProductAndItsAdapter) {
  LayerRig rig = make_layer();
  const AdapterChoice adapters = in_turn({rig.layer.adapters().load(make_layer_adapter(8, {Target::kRouter}))});
  const TensorView logits = linear(tensors, batch.input, weights.router.weight);
  const TensorView given = rig.run({.input = batch.input, .adapters = adapters, .router_logits = logits});
  EXPECT_LE(token_error(given, rig.run({batch.input})), 1e-3);
  EXPECT_GT(token_error(given, rig.run({batch.input, adapters})), 0.1);
}

TEST_P(WholeLayer, RecordingInAnyTypeLeavesTheOutputAlone) {
  config.routed_scaling_factor = 3;
  LayerRig rig = make_layer({.renormalize = true});
  const TensorView output = rig.run({batch.input});
  const Routing routing = rig.route({batch.input});
  const Values first_row = values_of(routing.weights.select(0, 0));
  EXPECT_NEAR(first_row[0] + first_row[1], 1, 1e-5);

  const TensorView ids = tensors.dirty(DType::kI64, {2, 16}, device()).transpose(0, 1);
  EXPECT_TRUE(same_bits(rig.run({.input = batch.input, .record = {.ids = ids}}), output));
  EXPECT_EQ(ids_of(ids), ids_of(routing.ids));
  const TensorView rounded = tensors.dirty(DType::kBF16, {16, 2}, device());
  EXPECT_TRUE(same_bits(rig.run({.input = batch.input, .record = {.weights = rounded}}), output));
  EXPECT_TRUE(same_bits(rounded, tensors.clone(routing.weights, DType::kBF16)));
}

TEST_P(WholeLayer, AReplayIsRecorded) {
  LayerRig rig = make_layer();
  const Routing record = rig.route({.input = batch.input, .replay = batch.routing});
  EXPECT_TRUE(same_bits(record.ids, batch.routing.ids));
  EXPECT_TRUE(same_bits(record.weights, batch.routing.weights));
}

TEST_P(WholeLayer, WritesOnlyItsOwnColumnsOfABufferThatItSharesWithTheInput) {
  LayerRig rig = make_layer();
  const TensorView buffer = tensors.dirty(DType::kBF16, {16, 513}, device());
  const TensorView input = buffer.slice(1, 0, 256);
  copy(input, batch.input);
  const TensorView output = rig.run({.input = input, .output = buffer.slice(1, 257, 256)});
  EXPECT_TRUE(same_bits(output, tensors.clone(rig.run({batch.input}), DType::kBF16)));
  EXPECT_TRUE(same_bits(input, batch.input));
  EXPECT_TRUE(same_bits(buffer.select(1, 256), tensors.dirty(DType::kBF16, {16})));
}

TEST_P(WholeLayer, ItsOwnWorkspaceServesBatchesOfAnyLength) {
  set_scene({.hidden = 32, .width = 16, .shared_width = 16}, 300);
  LayerRig rig = make_layer();
  const TensorView expected = rig.run({batch.input});
  for (const std::int64_t tokens : {3, 300, 1}) {
    const TensorView output = tensors.dirty(DType::kF32, {tokens, 32}, device());
    rig.layer.forward({.input = tensors.to(device(), batch.input.slice(0, 0, tokens)), .output = output});
    EXPECT_TRUE(same_bits(output, expected.slice(0, 0, tokens))) << tokens << " tokens";
  }
}

TEST_P(WholeLayer, AWorkspaceForMoreTokensIsNeverSmaller) {
  set_scene({.shared_width = 64, .shared_gate = true, .latent = 64});
  const LayerRig rig = make_layer();
  for (std::int64_t tokens = 0; tokens < 5000; ++tokens) {
    ASSERT_LE(rig.layer.workspace_bytes(tokens), rig.layer.workspace_bytes(tokens + 1)) << tokens << " tokens";
  }
}

MOIETY_ON_EVERY_BACKEND(WholeLayer);

}  // namespace
}  // namespace moiety::test
