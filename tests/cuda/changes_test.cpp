// Changes and the end of a layer, against work that other streams, threads and graphs have launched.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <thread>

#include "cuda/scene.hpp"
#include "moiety/graph.hpp"

namespace moiety::test {
namespace {

using namespace std::chrono_literals;

/// Holds back a stream, as earlier layers' work would.
void delay(Stream stream) {
  const auto sleep = [](void* /*unused*/) { std::this_thread::sleep_for(100ms); };
  cuda::check(cudaLaunchHostFunc(cuda::native(stream), sleep, nullptr), "delay a stream");
}

class ChangesTest : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (IsSkipped()) return;
    weights = random_layer(tensors, kSceneSizes);
    rig.emplace(backend(), kSceneConfig, weights);
    // The second replaces the first in place, and the third needs other memory.
    for (const std::int64_t rank : {16, 16, 40})
      adapters.push_back(tensors.to(device(), random_adapter(tensors, weights, rank)));
    pool().load(adapters[0]);
  }

  AdapterPool& pool() { return rig->layer.adapters(); }

  /// With adapter 0, on a stream that nothing orders with any other.
  FixedBatch side_batch(std::int64_t tokens) {
    FixedBatch fixed(tensors, rig->layer, tokens);
    fixed.stream = OwnStream(cudaStreamNonBlocking);
    copy(fixed.batch.adapters.ids, tensors.ids({tokens}, Shape(tokens, 0)));
    synchronize(device());
    return fixed;
  }

  TensorView eager(const FixedBatch& fixed) { return tensors.clone(fixed.eager(*rig), DType::kF32); }

  TensorView result(const FixedBatch& fixed) {
    synchronize(device(), fixed.stream);
    return fixed.batch.output;
  }

  /// Two sets of values for the routed experts.
  std::array<std::vector<WeightUpdate>, 2> two_updates() {
    std::array<std::vector<WeightUpdate>, 2> updates;
    for (std::vector<WeightUpdate>& update : updates) {
      const ExpertWeights values = tensors.to(device(), random_layer(tensors, kSceneSizes).routed);
      for (const auto matrix : {&ExpertWeights::gate, &ExpertWeights::up, &ExpertWeights::down}) {
        update.push_back({(rig->layer.weights().routed.*matrix).weight, (values.*matrix).weight});
      }
    }
    return updates;
  }

  LayerWeights weights;
  std::optional<LayerRig> rig;
  std::vector<Adapter> adapters;
};

TEST_P(ChangesTest, ComeAfterCallsAndReplaysThatOtherStreamsHaveQueued) {
  const auto updates = two_updates();
  const std::vector<std::function<void()>> changes{
      [&] { pool().replace(0, adapters[1]); }, [&] { pool().replace(0, adapters[2]); },
      [&] { pool().attach(0, adapters[0]); }, [&] { rig->layer.update_weights(updates[0]); },
      [&] { pool().unload(0); }};
  const FixedBatch fixed = side_batch(16);
  std::optional<Graph> graph;
  for (const bool replayed : {false, true}) {
    pool().replace(0, adapters[0]);
    rig->layer.update_weights(updates[1]);
    if (replayed) graph.emplace(fixed.stream, [&] { fixed.forward(rig->layer, fixed.stream); });
    for (std::size_t i = 0; i < changes.size(); ++i) {
      const TensorView before = eager(fixed);
      delay(fixed.stream);
      replayed ? graph->replay() : fixed.forward(rig->layer, fixed.stream);
      changes[i]();
      EXPECT_TRUE(identical(result(fixed), before)) << "change " << i << (replayed ? ", replayed" : "");
    }
  }
}

TEST_P(ChangesTest, ComeBeforeLaterCallsOnOtherStreams) {
  const FixedBatch fixed = side_batch(16);
  const TensorView expected = eager(fixed);
  pool().replace(0, adapters[1]);
  const OwnStream changing(cudaStreamNonBlocking);
  delay(changing);
  pool().attach(0, adapters[0], changing);
  fixed.forward(rig->layer, fixed.stream);
  EXPECT_TRUE(identical(result(fixed), expected));
}

TEST_P(ChangesTest, AreWholeForThreadsThatCallAndReplay) {
  constexpr std::int64_t kCalls = 400;
  const auto updates = two_updates();
  const auto enter_state = [&](int state) {
    state % 2 == 0 ? pool().replace(0, adapters[state / 2 % 3]) : rig->layer.update_weights(updates[state / 2 % 2]);
  };
  std::vector<FixedBatch> batches{side_batch(1), side_batch(1), side_batch(40), side_batch(40)};
  std::vector<std::vector<TensorView>> allowed(batches.size());
  for (int state = 0; state < 14; ++state) {
    enter_state(state);
    for (std::size_t i = 0; i < batches.size(); ++i) allowed[i].push_back(eager(batches[i]));
  }
  std::vector<Graph> graphs;
  std::vector<TensorView> outputs;
  for (const FixedBatch& fixed : batches) {
    graphs.emplace_back(fixed.stream, [&] { fixed.forward(rig->layer, fixed.stream); });
    outputs.push_back(tensors.dirty(DType::kF32, {kCalls, fixed.batch.input.shape[0], kSceneSizes.hidden}, device()));
  }
  synchronize(device());

  std::atomic<int> changes = 0;
  std::jthread changing([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) enter_state(changes++);
  });
  std::vector<std::future<void>> threads;
  for (std::size_t i = 0; i < batches.size(); ++i) {
    threads.push_back(std::async(std::launch::async, [&, i] {
      const FixedBatch& fixed = batches[i];
      for (std::int64_t call = 0; call < kCalls; ++call) {
        while (changes < call / 4) std::this_thread::yield();
        i % 2 == 0 ? launch_graph(graphs[i].executable(), fixed.stream) : fixed.forward(rig->layer, fixed.stream);
        copy(outputs[i].select(0, call), fixed.batch.output, fixed.stream);
      }
      synchronize(device(), fixed.stream);
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
  changing = {};

  for (std::size_t i = 0; i < batches.size(); ++i) {
    const TensorView all = tensors.clone(outputs[i], DType::kF32);
    for (std::int64_t call = 0; call < kCalls; ++call) {
      ASSERT_TRUE(
          std::ranges::any_of(allowed[i], [&](const TensorView& one) { return same_bits(all.select(0, call), one); }))
          << "thread " << i << ", call " << call;
    }
  }
}

TEST_P(ChangesTest, LeaveAnotherThreadsCaptureValid) {
  const FixedBatch fixed = side_batch(16);
  const OwnStream changing(cudaStreamNonBlocking);
  const Graph graph(fixed.stream, [&] {
    fixed.forward(rig->layer, fixed.stream);
    std::async(std::launch::async, [&] { pool().replace(0, adapters[2], changing); }).get();
  });
  graph.replay();
  EXPECT_TRUE(identical(result(fixed), eager(fixed)));
}

TEST_P(ChangesTest, AreRefusedDuringACaptureOnTheirOwnStream) {
  const auto updates = two_updates();
  const FixedBatch fixed = side_batch(16);
  const TensorView before = eager(fixed);
  const Graph graph(fixed.stream, [&] {
    EXPECT_TRUE(throws("capture", [&] { pool().replace(0, adapters[2], fixed.stream); }));
    EXPECT_TRUE(throws("capture", [&] { rig->layer.update_weights(updates[1], fixed.stream); }));
    fixed.forward(rig->layer, fixed.stream);
  });
  graph.replay();
  EXPECT_TRUE(identical(result(fixed), before));
}

TEST_P(ChangesTest, AGraphKeepsItsLayerForAsLongAsItLives) {
  const FixedBatch fixed = side_batch(16);
  const TensorView expected = eager(fixed);
  // The hook is never called by a replay, and shows when the layer is destroyed.
  auto token = std::make_shared<int>();
  const std::weak_ptr<int> alive = token;
  LayerOptions options{{.backend = backend()}};
  options.hooks.after_down = [token = std::move(token)](const HookCall& /*call*/) {};
  std::optional<Layer> layer(std::in_place, kSceneConfig, rig->layer.weights(), std::exchange(options, {}));
  layer->adapters().load(adapters[0]);
  std::optional<Graph> graph(std::in_place, fixed.stream, [&] { layer->forward(fixed.batch, Stream(fixed.stream)); });
  layer.reset();

  LayerRig other(backend(), kSceneConfig, weights);
  other.layer.adapters().load(adapters[1]);
  graph->replay();
  EXPECT_LT(token_error(result(fixed), expected), kTolerance);
  EXPECT_FALSE(alive.expired());
  graph.reset();
  for (int wait = 0; wait < 1000 && !alive.expired(); ++wait) std::this_thread::sleep_for(10ms);
  EXPECT_TRUE(alive.expired());
}

TEST_P(ChangesTest, TheLayersOwnWorkspaceServesSeveralStreamsAndGraphs) {
  std::vector<FixedBatch> batches{side_batch(300), side_batch(200), side_batch(100), side_batch(250)};
  const auto forward = [&](const FixedBatch& fixed) { rig->layer.forward(fixed.batch, Stream(fixed.stream)); };
  const Graph first(batches[0].stream, [&] { forward(batches[0]); });
  const Graph second(batches[1].stream, [&] { forward(batches[1]); });
  for (int round = 0; round < 20; ++round) {
    forward(batches[2]);
    forward(batches[3]);
    first.replay();
    second.replay();
  }
  for (const FixedBatch& fixed : batches) EXPECT_TRUE(identical(result(fixed), eager(fixed)));
}

MOIETY_ON_BACKENDS(ChangesTest, "cuda", "cuda-sm80");

}  // namespace
}  // namespace moiety::test
