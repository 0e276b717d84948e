// Faults that users of other MoE runtimes have met. Those of routers, of the clamp and of the pool are in their files.
#include <cmath>

#include "layer/scene.hpp"

namespace moiety::test {
namespace {

using Pitfalls = SceneTest;

TEST_P(Pitfalls, AdapterIdsDoNotOutliveTheirCall) {
  ExpertsRig rig = make_rig();
  rig.experts.adapters().load(make_adapter());
  const Workspace workspace = tensors.workspace(rig.experts.workspace_bytes(16), device());
  const auto run = [&](const AdapterChoice& adapters) {
    const TensorView output = tensors.dirty(DType::kBF16, {16, 256}, device());
    rig.experts.forward({tensors.to(device(), batch.input), tensors.to(device(), batch.routing),
                         tensors.to(device(), adapters), output},
                        workspace);
    return output;
  };
  const TensorView before = run({});
  EXPECT_FALSE(same_bits(run(in_turn({0})), before));
  EXPECT_TRUE(same_bits(run({}), before));
  run(in_turn({0}));
  EXPECT_TRUE(same_bits(run(in_turn({-1})), before));
}

TEST_P(Pitfalls, APoolDoesNotChangeTheBaseModel) {
  options.max_adapters = 0;
  ExpertsRig bare = make_rig();
  options.max_adapters = 4;
  options.max_rank = 64;
  ExpertsRig pooled = make_rig();
  const Adapter adapter = make_adapter(64);
  for (int id = 0; id < 4; ++id) pooled.experts.adapters().load(adapter);
  EXPECT_TRUE(same_bits(pooled.run(using_adapters({-1})), bare.run(using_adapters({-1}))));
}

TEST_P(Pitfalls, ASkippedExpertDoesNotReachAnotherSlot) {
  set_scene({.experts = 4});
  const Adapter adapter = make_adapter();
  Adapter huge = make_adapter();
  for (const Target target : {Target::kGate, Target::kUp, Target::kDown}) {
    fill(huge[target].a, 1000);
    fill(huge[target].b, 1000);
  }
  batch.routing.ids = tensors.ids({2}, {-1, 2}).repeat(0, 16);
  ExpertsRig rig = make_rig();
  rig.experts.adapters().load(huge);
  rig.experts.adapters().load(adapter);

  ExpertsRig alone("reference", {.top_k = 1}, weights);
  alone.experts.adapters().load(adapter);
  const Routing second{batch.routing.ids.slice(1, 1, 1), batch.routing.weights.slice(1, 1, 1)};
  EXPECT_LE(token_error(rig.run(using_adapters({1})), alone.run({batch.input, second, in_turn({0})})), kTolerance);
}

TEST_P(Pitfalls, ARepeatedExpertCountsWithBothWeights) {
  batch.routing = {tensors.ids({2}, {3, 3}).repeat(0, 16), tensors.floats({2}, {0.25, 0.75}).repeat(0, 16)};
  ExpertsRig once("reference", {.top_k = 1}, weights);
  const Routing whole{batch.routing.ids.slice(1, 0, 1), tensors.filled(DType::kF32, {16, 1}, 1)};
  EXPECT_LE(token_error(make_rig().run(batch), once.run({batch.input, whole})), kTolerance);
}

TEST_P(Pitfalls, ScoresThatUnderflowGiveAFiniteOutput) {
  LayerRig rig = make_layer({.scoring = Scoring::kSigmoid, .renormalize = true});
  const TensorView output =
      rig.run({.input = batch.input, .router_logits = tensors.filled(DType::kF32, {16, 8}, -120)});
  EXPECT_EQ(token_error(output, tensors.filled(DType::kF32, {16, 256}, 0)), 0);
}

TEST_P(Pitfalls, PaddingRowsDoNotLeakIntoRealOnes) {
  set_scene({.shared_width = 64, .shared_gate = true}, 64);
  LayerRig rig = make_layer();
  rig.layer.adapters().load(make_layer_adapter());
  const AdapterChoice adapters = in_turn({0, 0, -1});
  const TensorView alone = rig.run({batch.input.slice(0, 0, 8), {adapters.ids.slice(0, 0, 8)}});
  for (const float padding : {0.0F, NAN, 1e30F, INFINITY}) {
    fill(batch.input.slice(0, 8, 56), padding);
    EXPECT_TRUE(same_bits(rig.run({batch.input, adapters}).slice(0, 0, 8), alone)) << "padding of " << padding;
  }
  EXPECT_EQ(rig.layer.take_faults(), 0U);
}

// The rig fills the workspace and the output with 0xFF bytes.
TEST_P(Pitfalls, SkippedPairsAreNotMaskedByMultiplying) {
  batch.routing.ids = tensors.ids({16, 2}, {-1, -1, 0, -1, -1, 1, 2, 3, -1, -1, 4, -1, -1, 5, 6, 7,
                                            -1, -1, 7, -1, -1, 6, 5, 4, -1, -1, 3, -1, -1, 2, 1, 0});
  fill(batch.routing.weights.slice(0, 0, 4, 4), NAN);
  expect_like_reference({make_adapter(), make_adapter()});
  EXPECT_EQ(token_error(make_rig().run(batch).slice(0, 0, 4, 4), tensors.filled(DType::kF32, {4, 256}, 0)), 0);
}

TEST_P(Pitfalls, TheSharedExpertReadsTheInputBeforeItIsOverwritten) {
  for (const std::int64_t latent : {0, 64}) {
    set_scene({.shared_width = 96, .shared_gate = true, .latent = latent}, 40);
    LayerRig rig = make_layer();
    const AdapterChoice adapters = in_turn({rig.layer.adapters().load(make_layer_adapter()), -1});
    const TensorView separate = rig.run({batch.input, adapters, tensors.dirty(DType::kBF16, {40, 256})});
    const TensorView x = tensors.clone(batch.input, DType::kBF16, device());
    EXPECT_TRUE(same_bits(rig.run({x, adapters, x}), separate)) << "latent size " << latent;
  }
}

TEST_P(Pitfalls, AnEmptyBatchMayHaveNullPointers) {
  const auto empty = [&](DType dtype, const Shape& shape) {
    return TensorView::contiguous(nullptr, dtype, device(), shape);
  };
  const TensorView x = empty(DType::kBF16, {0, 256});
  const Routing routing{empty(DType::kI32, {0, 2}), empty(DType::kF32, {0, 2})};
  const AdapterChoice adapters{empty(DType::kI64, {0})};
  EXPECT_NO_THROW(make_rig().experts.forward({x, routing, adapters, x}, {}));
  EXPECT_NO_THROW(make_layer().layer.forward({.input = x, .adapters = adapters, .output = x, .record = routing}));
}

TEST_P(Pitfalls, AnAdapterOnSomeProjectionsIsApplied) {
  expect_like_reference({make_adapter(8, {Target::kGate, Target::kUp})});
  expect_like_reference({make_adapter(8, {Target::kDown})});
  expect_like_reference({make_adapter(8, {Target::kGate}), make_adapter(8, {Target::kUp})});
}

TEST_P(Pitfalls, RanksUpToTheMaximumMix) {
  expect_like_reference({make_adapter(1), make_adapter(4), make_adapter(24), make_adapter(128), make_adapter(256)});
}

TEST_P(Pitfalls, RunsGiveTheSameBits) {
  set_scene({.experts = 2, .hidden = 7168, .width = 16}, 1);
  options.threads = backend() == "reference" ? 1 : 2;
  ExpertsRig rig = make_rig();
  const Batch adapted = using_adapters({rig.experts.adapters().load(make_adapter(16))});
  const TensorView first = rig.run(adapted);
  for (int run = 1; run < 200; ++run) ASSERT_TRUE(same_bits(rig.run(adapted), first)) << "run " << run;
}

TEST_P(Pitfalls, UpdatedWeightsAreUsed) {
  // No back end reads this layout in place, bar the reference.
  weights.routed.down.weight = tensors.random(DType::kBF16, {8, 128, 256}, 0.1).transpose(1, 2);
  LayerRig rig = make_layer();
  const LayerWeights& live = rig.layer.weights();
  rig.run({batch.input});
  for (int update = 0; update < 2; ++update) {
    weights = random_layer(tensors);
    copy(live.router.weight, weights.router.weight);
    for (const auto part : {&ExpertWeights::gate, &ExpertWeights::up, &ExpertWeights::down}) {
      copy((live.routed.*part).weight, (weights.routed.*part).weight);
    }
    rig.layer.weights_changed();
  }
  EXPECT_TRUE(same_bits(rig.run({batch.input}), make_layer().run({batch.input})));
}

TEST_P(Pitfalls, RecordedRoutesAreLogicalIds) {
  LayerRig plain = make_layer();
  const Routing expected = plain.route({batch.input});

  options.local_experts = {7, 6, 5, 4, 3, 2, 1, 0};
  for (const auto part : {&ExpertWeights::gate, &ExpertWeights::up, &ExpertWeights::down}) {
    TensorView& weight = (weights.routed.*part).weight;
    const TensorView reversed = tensors.dirty(weight.dtype, shape_of(weight));
    for (int expert = 0; expert < 8; ++expert) copy(reversed.select(0, 7 - expert), weight.select(0, expert));
    weight = reversed;
  }
  LayerRig rig = make_layer();
  const Routing record{tensors.dirty(DType::kI64, {16, 2}, device()), tensors.dirty(DType::kF32, {16, 2}, device())};
  const TensorView output = rig.run({.input = batch.input, .record = record});
  EXPECT_EQ(ids_of(record.ids), ids_of(expected.ids));
  EXPECT_TRUE(same_bits(output, plain.run({batch.input})));
  EXPECT_TRUE(same_bits(rig.run({.input = batch.input, .replay = record}), output));
}

MOIETY_ON_EVERY_BACKEND(Pitfalls);

using LongBatch = BackendTest;

TEST_P(LongBatch, OffsetsPass32Bits) {
  constexpr std::int64_t kTokens = 40'000;
  constexpr std::int64_t kHidden = 7168;
  constexpr std::int64_t kChecked = 64;
  const ExpertsConfig config{.top_k = 8};
  const LayerWeights weights = random_layer(tensors, {.hidden = kHidden, .width = 8});
  const Adapter adapter = random_adapter(tensors, {.routed = weights.routed}, 2);

  // Rows that overlap are all different, and cheap to make.
  TensorView input = tensors.random(DType::kBF16, {8 * kTokens + kHidden}).slice(0, 0, kHidden).repeat(0, kTokens);
  input.strides[0] = 8;
  const Routing routing = random_routing(tensors, kTokens, 8, 8);
  const TensorView adapter_ids = tensors.random_ids({kTokens}, -1, 0);
  if (backend() == "cpu") {
    // The rows in between keep their places but skip the arithmetic, which would take too long.
    const std::int64_t between = kTokens - 2 * kChecked;
    copy(routing.ids.slice(0, kChecked, between), tensors.random_ids({8}, -1, -1).repeat(0, between));
  }

  ExpertsRig rig(backend(), config, weights, {.max_rank = 16});
  ExpertsRig reference("reference", config, weights);
  rig.experts.adapters().load(adapter);
  reference.experts.adapters().load(adapter);
  const TensorView output =
      rig.run({input, routing, {adapter_ids}, tensors.dirty(DType::kBF16, {kTokens, kHidden}, device())});
  for (const std::int64_t first : {std::int64_t{0}, kTokens - kChecked}) {
    const auto rows = [&](const TensorView& tensor) { return tensor.slice(0, first, kChecked); };
    const TensorView expected =
        reference.run({rows(input), {rows(routing.ids), rows(routing.weights)}, {rows(adapter_ids)}});
    EXPECT_LE(token_error(rows(output), expected), kTolerance) << "from row " << first;
  }
}

MOIETY_ON_FAST_BACKENDS(LongBatch);

}  // namespace
}  // namespace moiety::test
