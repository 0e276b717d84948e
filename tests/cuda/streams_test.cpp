// Calls that do not wait for one another, and ids that the host never sees.
#include <future>

#include "cuda/scene.hpp"

namespace moiety::test {
namespace {

class StreamsTest : public BackendTest {};

TEST_P(StreamsTest, ThreadsCallOneLayerOnStreamsOfTheirOwn) {
  const LayerWeights weights = random_layer(tensors, kSceneSizes);
  LayerRig rig(backend(), kSceneConfig, weights);
  for (const std::int64_t rank : {8, 24}) rig.layer.adapters().load(random_adapter(tensors, weights, rank));
  constexpr std::int64_t kCalls = 20;
  std::vector<FixedBatch> batches;
  std::vector<TensorView> outputs;
  for (const std::int64_t tokens : {1, 16, 70}) {
    const FixedBatch& fixed = batches.emplace_back(tensors, rig.layer, tokens);
    copy(fixed.batch.adapters.ids, tensors.random_ids({tokens}, -1, 1));
    outputs.push_back(tensors.dirty(DType::kF32, {kCalls, tokens, kSceneSizes.hidden}, device()));
  }
  const Adapter unused = tensors.to(device(), random_adapter(tensors, weights, 8));
  const OwnStream swaps;

  std::vector<std::future<void>> threads;
  for (std::size_t i = 0; i < batches.size(); ++i) {
    threads.push_back(std::async(std::launch::async, [&, fixed = batches[i], output = outputs[i]]() mutable {
      for (std::int64_t call = 0; call < kCalls; ++call) {
        fixed.batch.output = output.select(0, call);
        fixed.forward(rig.layer, fixed.stream);
      }
    }));
  }
  for (std::int64_t call = 0; call < kCalls; ++call) rig.layer.adapters().replace(5, unused, swaps);
  for (std::future<void>& thread : threads) thread.get();

  for (std::size_t i = 0; i < batches.size(); ++i) {
    EXPECT_TRUE(identical(outputs[i], batches[i].eager(rig).repeat(0, kCalls)))
        << outputs[i].shape[1] << " tokens; a row is a call";
  }
}

// Each kernel may start before the last has ended, so this finds one that reads or writes before it has waited.
TEST_P(StreamsTest, CallsInARowSeeOneAnothersOutput) {
  const LayerWeights weights = random_layer(tensors, kSceneSizes);
  LayerRig rig(backend(), kSceneConfig, weights);
  rig.layer.adapters().load(random_adapter(tensors, weights, 16));
  for (const std::int64_t tokens : {1, 100}) {
    FixedBatch fixed(tensors, rig.layer, tokens);
    copy(fixed.batch.adapters.ids, tensors.random_ids({tokens}, -1, 0));
    const TensorView start = fixed.batch.input;
    const auto chain = [&](bool waits) {
      fixed.batch.input = fixed.batch.output = tensors.clone(start, DType::kBF16, device());
      const auto calls = [&] {
        for (int call = 0; call < 3; ++call) {
          fixed.forward(rig.layer, fixed.stream);
          if (waits) synchronize(device(), fixed.stream);
        }
      };
      // A graph leaves no gaps between its kernels, however slow the host is.
      waits ? calls() : Graph(fixed.stream, calls).replay();
      return fixed.batch.output;
    };
    const TensorView expected = chain(true);
    ASSERT_EQ(token_error(expected, expected), 0) << "the chain must stay finite";
    for (int run = 0; run < 5; ++run) ASSERT_TRUE(identical(chain(false), expected)) << tokens << " tokens";
  }
}

TEST_P(StreamsTest, WildIdsSpoilTheirRowsAndSetTheirBits) {
  const LayerWeights weights = random_layer(tensors, kSceneSizes);
  const TensorView input = tensors.random(DType::kBF16, {4, kSceneSizes.hidden});
  const TensorView routing_weights = tensors.filled(DType::kF32, {4, 2}, 0.5F);
  constexpr std::int64_t kHuge = std::int64_t{1} << 32;
  for (const bool as_hooks : {false, true}) {
    SCOPED_TRACE(as_hooks ? "adapters as hooks" : "fused adapters");
    LayerRig rig(backend(), kSceneConfig, weights, {{.max_adapters = 4, .adapters_as_hooks = as_hooks}});
    rig.layer.adapters().load(random_adapter(tensors, weights, 8));
    const auto run = [&](const Shape& experts, const Shape& adapters) {
      return rig.run({.input = input,
                      .adapters = {.ids = tensors.ids({4}, adapters, DType::kI64)},
                      .replay = {tensors.ids({4, 2}, experts, DType::kI64), routing_weights}});
    };
    const Shape experts{-1, 2, 3, -1, 7, -1, 0, 1};
    const Shape adapters{0, -1, -1, -1};
    const TensorView expected = run(experts, adapters);
    EXPECT_EQ(rig.layer.take_faults(), 0U);
    EXPECT_TRUE(spoils_only(run({8, 2, 3, -2, 7, kHuge, 0, 1}, adapters), expected, {0, 1, 2}));
    EXPECT_EQ(rig.layer.take_faults(), kBadExpertId);
    for (const auto& [wild, rows] : {std::pair(Shape{0, 4, -2, kHuge}, Shape{1, 2, 3}), {{0, -1, 3, -1}, {2}}}) {
      EXPECT_TRUE(spoils_only(run(experts, wild), expected, rows)) << testing::PrintToString(wild);
      EXPECT_EQ(rig.layer.take_faults(), kBadAdapterId) << testing::PrintToString(wild);
    }
    EXPECT_EQ(rig.layer.take_faults(), 0U);
  }
}

MOIETY_ON_BACKENDS(StreamsTest, "cuda", "cuda-sm80");

}  // namespace
}  // namespace moiety::test
