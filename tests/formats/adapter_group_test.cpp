// Two slices that have only `Options::adapter_group` in common, and that differ.
#include <cmath>
#include <future>

#include "formats/drafts.hpp"
#include "support/backends.hpp"
#include "support/thread_ranks.hpp"

namespace moiety::test {
namespace {

class AdapterGroupTest : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (!IsSkipped()) connect(true);
  }

  void connect(bool synchronous) {
    const auto meeting = std::make_shared<Meeting>();
    for (int rank = 0; rank < 2; ++rank)
      groups[rank] = std::make_shared<ThreadRank>(rank, 2, device(), meeting, synchronous);
  }

  LayerRig load(int rank, const fs::path& model = model_of("qwen3_moe")) const {
    LoadOptions options;
    options.backend = backend();
    options.threads = 1;
    options.max_rank = 8;
    options.shard = {rank, 2};
    options.adapter_group = groups[rank];
    LayerRig rig(Layer::load(model, 1, options));
    rig.layer.load_adapter(adapter_of("qwen3_moe", "per_expert_r5"));
    return rig;
  }

  /// What `step(rank)` throws on each rank, or "".
  static std::array<std::string, 2> errors_of(const std::function<void(int)>& step) {
    const auto error_of = [&](int rank) -> std::string {
      try {
        step(rank);
      } catch (const Error& error) {
        return error.what();
      }
      return {};
    };
    std::future other = std::async(std::launch::async, error_of, 1);
    return {error_of(0), other.get()};
  }

  static testing::AssertionResult both_throw(const std::string& part, const std::function<void(int)>& step) {
    for (const std::string& error : errors_of(step)) {
      if (error.find(part) == std::string::npos) return testing::AssertionFailure() << "a rank threw '" << error << "'";
    }
    return testing::AssertionSuccess();
  }

  void expect_agreement(std::array<LayerRig, 2>& rigs) const {
    const auto run = [&](int rank) { EXPECT_FALSE(std::isnan(values_of(rigs[rank].run(batch))[0])); };
    EXPECT_EQ(errors_of(run), (std::array<std::string, 2>{}));
  }

  std::array<std::shared_ptr<Communicator>, 2> groups;
  const LayerBatch batch{.input = tensors.random(DType::kF32, {3, 64}), .adapters = {tensors.ids({3}, {0, -1, 0})}};
};

TEST_P(AdapterGroupTest, GradientsAreRefused) {
  std::array rigs{load(0), load(1)};
  EXPECT_TRUE(both_throw("no backward pass, as its adapters are sharded over several ranks",
                         [&](int rank) { rigs[rank].layer.forward_for_backward(batch, {}, {}); }));
  expect_agreement(rigs);
}

TEST_P(AdapterGroupTest, CallsThatDifferAreRefused) {
  std::array rigs{load(0), load(1)};
  const auto with_odd = [&](const LayerBatch& odd) {
    return [&, odd](int rank) { rigs[rank].run(rank == 0 ? batch : odd); };
  };
  const TensorView& input = batch.input;
  EXPECT_TRUE(both_throw("different tokens", with_odd({tensors.random(DType::kF32, {3, 64}), batch.adapters})));
  EXPECT_TRUE(both_throw("different adapters", with_odd({input, {tensors.ids({3}, {0, 0, -1})}})));
  EXPECT_TRUE(both_throw("rank 1 passes none", with_odd({input})));
  EXPECT_TRUE(both_throw("rank 1 passes 2", with_odd({input.slice(0, 0, 2)})));
  EXPECT_TRUE(both_throw("rank 1 passes 0", with_odd({input.slice(0, 0, 0)})));
  EXPECT_TRUE(both_throw("input", with_odd({input.slice(1, 0, 63)})));
  const Routing routing = random_routing(tensors, 3, 3, 8);
  EXPECT_TRUE(
      both_throw("route their tokens", with_odd({.input = input, .adapters = batch.adapters, .replay = routing})));
  std::array others{load(0), load(1)};
  EXPECT_TRUE(both_throw("another layer", [&](int rank) { (rank == 0 ? rigs : others)[rank].run(batch); }));
  expect_agreement(rigs);
}

TEST_P(AdapterGroupTest, TheNextCallComparesWhatEachRankHasChangedByItself) {
  std::array rigs{load(0), load(1)};
  const auto run = [&](int rank) { rigs[rank].run(batch); };
  rigs[1].layer.weights_changed();
  EXPECT_TRUE(both_throw("weight updates", run));
  rigs[0].layer.weights_changed();
  expect_agreement(rigs);

  std::array<Adapter, 2> adapters;
  const TensorView a = tensors.random(DType::kF32, {8, 4, 24});
  for (int rank = 0; rank < 2; ++rank) {
    adapters[rank][Target::kDown] = {a, tensors.random(DType::kF32, {8, 64, 4})};
    rigs[rank].layer.adapters().replace(0, rigs[rank].layer.part_of(adapters[rank]));
  }
  EXPECT_TRUE(both_throw("hold different adapters", run));
  rigs[1].layer.adapters().replace(0, rigs[1].layer.part_of(adapters[0]));
  expect_agreement(rigs);
}

TEST_P(AdapterGroupTest, CheckpointsAreComparedBySamples) {
  Draft draft(model_of("qwen3_moe"));
  fill(draft.tensors.at("model.layers.1.mlp.experts.5.up_proj.weight"), 0.5F);
  std::array rigs{load(0), load(1, draft.save())};
  EXPECT_TRUE(both_throw("different checkpoints", [&](int rank) { rigs[rank].run(batch); }));
}

TEST_P(AdapterGroupTest, ACallThatDoesNotWaitGivesNanAndTheNextThrows) {
  connect(false);
  std::array rigs{load(0), load(1)};
  const std::array inputs{batch.input, tensors.random(DType::kF32, {3, 64})};
  EXPECT_TRUE(both_throw("an earlier call returned NaN", [&](int rank) {
    const std::vector<float> output = values_of(rigs[rank].run({inputs[rank], batch.adapters}));
    EXPECT_TRUE(std::ranges::all_of(output, [](float value) { return std::isnan(value); }));
    rigs[rank].run(batch);
  }));
  expect_agreement(rigs);
}

TEST_P(AdapterGroupTest, ExpertsDoNotCompareRowsThatTheyDoNotRead) {
  const LayerWeights weights = random_layer(tensors);
  const auto make = [&](int rank) {
    return ExpertsRig(backend(), {.top_k = 1}, weights, {.threads = 1, .max_rank = 8, .adapter_group = groups[rank]});
  };
  std::array rigs{make(0), make(1)};
  const std::array inputs{tensors.filled(DType::kF32, {2, 256}, 1), tensors.filled(DType::kF32, {2, 256}, 1)};
  fill(inputs[1].select(0, 1), 2);
  const auto run = [&](std::int64_t second_expert) {
    const Routing routing{tensors.ids({2, 1}, {3, second_expert}), tensors.filled(DType::kF32, {2, 1}, 1)};
    return [&, routing](int rank) { rigs[rank].run({.input = inputs[rank], .routing = routing}); };
  };
  EXPECT_EQ(errors_of(run(-1)), (std::array<std::string, 2>{}));
  EXPECT_TRUE(both_throw("different tokens", run(0)));
}

MOIETY_ON_FAST_BACKENDS(AdapterGroupTest);

}  // namespace
}  // namespace moiety::test
