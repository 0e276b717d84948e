// One captured graph serves any routing, any adapters and any weights.
#include "cuda/scene.hpp"

namespace moiety::test {
namespace {

class GraphTest : public BackendTest {
 protected:
  static Graph capture(const Layer& layer, const FixedBatch& fixed) {
    return {fixed.stream, [&] { fixed.forward(layer, fixed.stream); }};
  }

  void check_replays(std::int64_t tokens, int replays, const LayerOptions& options, bool given_routing) {
    const LayerWeights weights = random_layer(tensors, kSceneSizes);
    LayerRig rig(backend(), kSceneConfig, weights, options);
    for (const std::int64_t rank : {8, 3, 32}) rig.layer.adapters().load(random_adapter(tensors, weights, rank));
    FixedBatch fixed(tensors, rig.layer, tokens);
    LayerBatch& batch = fixed.batch;
    if (given_routing) batch.replay = tensors.to(device(), random_routing(tensors, tokens, 2, kSceneSizes.experts));
    const Graph graph = capture(rig.layer, fixed);

    for (int replay = 0; replay < replays; ++replay) {
      // Every fourth batch has no adapter at all.
      copy(batch.adapters.ids, tensors.random_ids({tokens}, -1, replay % 4 - 1));
      copy(batch.input, tensors.random(DType::kBF16, shape_of(batch.input)));
      if (given_routing) copy(batch.replay.ids, tensors.random_ids({tokens, 2}, -1, kSceneSizes.experts - 1));
      graph.replay();
      ASSERT_TRUE(identical(batch.output, fixed.eager(rig))) << "replay " << replay;
    }
    EXPECT_EQ(rig.layer.take_faults(), 0U);
  }
};

TEST_P(GraphTest, ReplaysWithNewExpertIdsAndAdapterMixes) { check_replays(16, 100, {}, true); }
TEST_P(GraphTest, ReplaysTheRouterAtOneToken) { check_replays(1, 20, {}, false); }
TEST_P(GraphTest, ReplaysTheRouterAtManyTokens) { check_replays(300, 4, {}, false); }
TEST_P(GraphTest, ReplaysAdaptersAsHooks) { check_replays(16, 8, {{.adapters_as_hooks = true}}, false); }

TEST_P(GraphTest, ReplaysATrainingStep) {
  constexpr std::int64_t kTokens = 300;
  const LayerWeights weights = random_layer(tensors, kSceneSizes);
  LayerRig rig(backend(), kSceneConfig, weights);
  const Adapter adapter = random_adapter(tensors, weights, 8);
  AdapterGradients wanted{rig.layer.adapters().load(adapter)};
  const FixedBatch fixed(tensors, rig.layer, kTokens);
  const LayerBatch& batch = fixed.batch;
  const auto room_like = [&](const TensorView& view) { return tensors.dirty(DType::kF32, shape_of(view), device()); };
  const TensorView of_b = wanted.factors[Target::kUp].b = room_like(adapter[Target::kUp].b);
  const LayerGradients gradients{.output = batch.input, .input = room_like(batch.input), .adapters = {&wanted, 1}};
  const Workspace saved = tensors.workspace(rig.layer.saved_bytes(kTokens), device());
  const Workspace workspace = tensors.workspace(
      std::max(rig.layer.workspace_bytes(kTokens), rig.layer.backward_workspace_bytes(kTokens)), device());
  const auto step = [&] {
    rig.layer.backward(rig.layer.forward_for_backward(batch, saved, workspace, fixed.stream), batch, gradients,
                       workspace, fixed.stream);
  };
  const auto results = [&] {
    EXPECT_EQ(rig.layer.take_faults(fixed.stream), 0U);
    return std::pair(values_of(gradients.input), values_of(of_b));
  };
  const Graph graph(fixed.stream, step);

  for (int replay = 0; replay < 3; ++replay) {
    copy(batch.adapters.ids, tensors.random_ids({kTokens}, -1, 0));
    copy(batch.input, tensors.random(DType::kBF16, shape_of(batch.input)));
    graph.replay();
    const auto replayed = results();
    step();
    ASSERT_TRUE(results() == replayed) << "replay " << replay;
  }
}

TEST_P(GraphTest, FollowsAdaptersThatChangeAfterTheCapture) {
  const LayerWeights weights = random_layer(tensors, kSceneSizes);
  LayerRig rig(backend(), kSceneConfig, weights);
  AdapterPool& pool = rig.layer.adapters();
  const FixedBatch fixed(tensors, rig.layer, 16);
  const Graph graph = capture(rig.layer, fixed);
  const TensorView base = fixed.eager(rig);
  copy(fixed.batch.adapters.ids, tensors.ids({16}, Shape(16, 0)));

  // The second replaces the first in place, and the third leaves most targets alone.
  for (const Adapter& adapter : {random_adapter(tensors, weights, 32), random_adapter(tensors, weights, 32),
                                 random_adapter(tensors, weights, 8, {Target::kDown})}) {
    LayerRig fresh(backend(), kSceneConfig, weights);
    fresh.layer.adapters().load(adapter);
    const TensorView expected = fixed.eager(fresh);
    ASSERT_GT(token_error(expected, base), 0.05);
    pool.replace(0, tensors.to(device(), adapter), fixed.stream);
    graph.replay();
    EXPECT_TRUE(identical(fixed.batch.output, expected)) << "rank " << adapter[Target::kDown].a.shape[1];
    EXPECT_EQ(rig.layer.take_faults(fixed.stream), 0U);
  }

  pool.unload(0, fixed.stream);
  pool.load(random_adapter(tensors, weights, 8), fixed.stream);
  graph.replay();
  EXPECT_EQ(nan_rows(fixed.batch.output).size(), 16U) << "after unloading";
  EXPECT_EQ(rig.layer.take_faults(fixed.stream), kBadAdapterId);
}

TEST_P(GraphTest, FollowsWeightsThatChangeAfterTheCapture) {
  // The second layer's weights cannot be read in place.
  for (const Sizes& sizes : {Sizes{}, Sizes{.hidden = 100, .width = 36}}) {
    LayerRig rig(backend(), kSceneConfig, random_layer(tensors, sizes));
    const FixedBatch fixed(tensors, rig.layer, 16);
    const Graph graph = capture(rig.layer, fixed);
    for (int update = 0; update < 2; ++update) {
      LayerRig fresh(backend(), kSceneConfig, random_layer(tensors, sizes));
      const TensorView expected = fixed.eager(fresh);
      const LayerWeights& to = rig.layer.weights();
      const LayerWeights& from = fresh.layer.weights();
      graph.replay();
      copy(to.router.weight, from.router.weight, fixed.stream);
      for (const auto matrix : {&ExpertWeights::gate, &ExpertWeights::up, &ExpertWeights::down}) {
        copy((to.routed.*matrix).weight, (from.routed.*matrix).weight, fixed.stream);
      }
      rig.layer.weights_changed(fixed.stream);
      graph.replay();
      EXPECT_TRUE(identical(fixed.batch.output, expected)) << "H=" << sizes.hidden << ", update " << update;
    }
  }
}

MOIETY_ON_BACKENDS(GraphTest, "cuda", "cuda-sm80");

}  // namespace
}  // namespace moiety::test
