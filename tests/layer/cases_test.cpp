// Checkpoints and adapters with the outputs that transformers and PEFT give.
#include <algorithm>

#include "layer/scene.hpp"
#include "properties/engine.hpp"
#include "support/case.hpp"

namespace moiety::test {
namespace {

void expect_to_agree_with_peft(const Case& given, const std::string& backend) {
  LayerRig rig = given.load(backend);
  const TensorView actual = rig.run(given.batch());
  EXPECT_LE(token_error(actual, given.output), kTolerance);

  // The files hold no base output for adapted tokens. The reference's stands in, proven by the tokens without one.
  const TensorView base = rig.run({.input = given.input});
  LayerRig reference = given.load("reference");
  const TensorView expected_base = reference.run({.input = given.input});
  const std::vector<std::int64_t> ids = ids_of(given.adapter_ids);
  for (std::int64_t token = 0; token < std::ssize(ids); ++token) {
    const auto row = [&](const TensorView& tensor) { return tensor.slice(0, token, 1); };
    if (ids[token] < 0) {
      EXPECT_TRUE(same_bits(row(actual), row(base))) << "token " << token;
    } else {
      EXPECT_LE(effect_error(row(actual), row(base), row(given.output), row(expected_base)), kEffectTolerance)
          << "token " << token << ", adapter " << ids[token];
    }
  }
}

using CaseTest = OnEveryCase;

TEST_P(CaseTest, AgreesWithPeft) {
  if (backend() != "cpu") return expect_to_agree_with_peft(given, backend());
  for (const Engine& engine : cpu_engines()) {
    if (!engine.available()) continue;
    SCOPED_TRACE(engine.name());
    const IsaCap cap(engine);
    expect_to_agree_with_peft(given, backend());
  }
}

TEST_P(CaseTest, AgreesWithPeftThroughHooks) {
  LoadOptions options;
  options.adapters_as_hooks = true;
  EXPECT_LE(token_error(given.load(backend(), options).run(given.batch()), given.output), kTolerance);
}

MOIETY_ON_EVERY_CASE(CaseTest);

using LoadedLayerTest = BackendTest;

TEST_P(LoadedLayerTest, LocalExpertsAddUpToTheWholeLayer) {
  const Case given("qwen3_moe");
  const std::int64_t experts = given.load(backend()).layer.weights().routed.experts();
  std::array<LoadOptions, 2> halves;
  for (int expert = static_cast<int>(experts) - 1; expert >= 0; --expert) {
    halves[expert % 2].local_experts.push_back(expert);
  }
  std::vector<float> sum = values_of(given.load(backend(), halves[0]).run(given.batch()));
  const std::vector<float> rest = values_of(given.load(backend(), halves[1]).run(given.batch()));
  std::ranges::transform(sum, rest, sum.begin(), std::plus<>());
  EXPECT_LE(token_error(tensors.floats(shape_of(given.output), sum), given.output), kTolerance);
}

TEST_P(LoadedLayerTest, ConvertsTheWeightsWhenAsked) {
  const Case given("mixtral");
  LoadOptions options;
  options.dtype = DType::kF16;
  LayerRig rig = given.load(backend(), options);
  EXPECT_EQ(rig.layer.weights().routed.dtype(), DType::kF16);
  EXPECT_LE(token_error(rig.run(given.batch()), given.output), kTolerance);
}

TEST_P(LoadedLayerTest, WeightOnlyKernelsRefuseFp8Activations) {
  const std::string weight_only = is_gpu(backend()) ? "cuda-sm80" : backend();
  LoadOptions options;
  options.fp8_activations = true;
  const auto load = [&] { return Case("quant_fp8_block").load(weight_only, options); };
  EXPECT_TRUE(throws("weight-only", load, ErrorCode::kUnsupported));
}

TEST_P(LoadedLayerTest, CountsItsWeightsBytes) {
  LoadOptions options;
  options.backend = backend();
  options.max_adapters = 0;
  const Layer layer = Layer::load(kCases / "mixtral/model", Case("mixtral").layer, options);
  const LayerWeights& weights = layer.weights();
  const std::size_t bytes = 2 * (3 * weights.routed.down.weight.elements() + weights.router.weight.elements());
  EXPECT_GE(layer.bytes(), bytes);
  EXPECT_LE(layer.bytes() - layer.copied_bytes(), 1.05 * bytes);
}

TEST_P(LoadedLayerTest, AFileThatThePoolRefusesIsNamedAndChangesNothing) {
  const Case given("qwen3_moe");
  LoadOptions options;
  options.backend = backend();
  options.max_rank = 4;
  LayerRig rig(Layer::load(given.folder / "model", given.layer, options));
  EXPECT_EQ(rig.layer.load_adapter(given.folder / "adapters/fused_r4", 3).id, 3);
  const LayerBatch batch{.input = given.input, .adapters = {tensors.random_ids(shape_of(given.adapter_ids), 3, 3)}};
  const TensorView before = rig.run(batch);
  EXPECT_TRUE(throws("per_expert_r5: adapter.gate: its rank is 5",
                     [&] { rig.layer.load_adapter(given.folder / "adapters/per_expert_r5", 3); }));
  EXPECT_TRUE(same_bits(rig.run(batch), before));
}

TEST_P(LoadedLayerTest, AnAdapterThatIsReadCanBeMeasuredAndLoadedLater) {
  const Case given("gpt_oss_layouts");
  LayerRig rig = given.load(backend());
  AdapterPool& pool = rig.layer.adapters();
  const TensorView before = rig.run(given.batch());
  pool.unload(0);
  const std::size_t others = pool.bytes();

  const HostAdapter adapter = rig.layer.read_adapter(given.folder / "adapters/megatron_r2");
  EXPECT_EQ(pool.bytes(), others);
  pool.replace(0, adapter);
  EXPECT_EQ(pool.bytes(), others + pool.bytes_for(adapter));
  EXPECT_TRUE(same_bits(rig.run(given.batch()), before));
}

MOIETY_ON_EVERY_BACKEND(LoadedLayerTest);

}  // namespace
}  // namespace moiety::test
