// The GEMV path, for a batch of one token. The properties test it too, but at small sizes and with 16-bit activations.
#include "cuda/scene.hpp"
#include "support/quantized.hpp"
#include "support/variable.hpp"

namespace moiety::test {
namespace {

Batch token_of(const Batch& all, std::int64_t token) {
  const auto own = [&](const TensorView& view) { return view.slice(0, token, 1); };
  return {own(all.input), {own(all.routing.ids), own(all.routing.weights)}, {own(all.adapters.ids)}};
}

class GemvTest : public BackendTest {
 protected:
  LayerWeights random_experts(const Sizes& sizes) {
    LayerWeights weights = random_layer(tensors, sizes);
    weights.router = {};
    return weights;
  }

  /// Token i takes the adapter of `ranks[i]`, and a last one takes none.
  void expect_same_bits_alone(const Sizes& sizes, int top_k, const std::string& coding,
                              const std::vector<std::int64_t>& ranks, const Options& options = {}) {
    SCOPED_TRACE(coding);
    LayerWeights weights = random_experts(sizes);
    std::vector<Adapter> adapters;
    adapters.reserve(ranks.size());
    for (const std::int64_t rank : ranks) adapters.push_back(random_adapter(tensors, weights, rank));
    if (!coding.empty()) encode_randomly(tensors, weights, {coding_called(coding)});
    ExpertsRig rig(backend(), {.top_k = top_k}, weights, options);
    std::vector<std::int64_t> slots(ranks.size() + 1, -1);
    for (std::size_t i = 0; i < ranks.size(); ++i) slots[i] = rig.experts.adapters().load(adapters[i]);

    const std::int64_t tokens = std::ssize(slots);
    const Batch all{tensors.random(sizes.dtype, {tokens, sizes.hidden}),
                    random_routing(tensors, tokens, top_k, sizes.experts),
                    {tensors.ids({tokens}, slots)}};
    const TensorView together = rig.run(all);
    for (std::int64_t token = 0; token < tokens; ++token) {
      EXPECT_TRUE(identical(rig.run(token_of(all, token)), together.slice(0, token, 1))) << "token " << token;
    }
  }
};

TEST_P(GemvTest, TakesFourKernelsInPlaceOfThreeUnlessTheGroupedPathIsForced) {
  const LayerWeights weights = random_layer(tensors, kSceneSizes);
  const auto kernels_with = [&](const char* variable, const char* value) {
    const ScopedVariable forced(variable, value);
    const LayerRig rig(backend(), kSceneConfig, weights);
    const FixedBatch fixed(tensors, rig.layer, 1);
    return Graph(fixed.stream, [&] { fixed.forward(rig.layer, fixed.stream); }).nodes();
  };
  const auto usual = kernels_with("MOIETY_CUDA_PATH", "");
  EXPECT_EQ(kernels_with("MOIETY_CUDA_PATH", "gemv"), usual);
  EXPECT_EQ(kernels_with("MOIETY_CUDA_PATH", "grouped"), usual - 1);
  EXPECT_EQ(kernels_with("MOIETY_CUDA_TILE", "16x128"), usual - 1);
  EXPECT_TRUE(throws("MOIETY_CUDA_PATH: 'gemm' is not one of", [&] { kernels_with("MOIETY_CUDA_PATH", "gemm"); }));
}

TEST_P(GemvTest, TakesHighRanksTooWhenItIsForced) {
  const LayerWeights weights = random_layer(tensors, kSceneSizes);
  const auto kernels_with = [&](const char* path) {
    const ScopedVariable forced("MOIETY_CUDA_PATH", path);
    LayerRig rig(backend(), kSceneConfig, weights);
    rig.layer.adapters().load(random_adapter(tensors, weights, 96));
    const FixedBatch fixed(tensors, rig.layer, 1);
    return Graph(fixed.stream, [&] { fixed.forward(rig.layer, fixed.stream); }).nodes();
  };
  EXPECT_EQ(kernels_with("gemv"), kernels_with("") + 1);
}

TEST_P(GemvTest, TakesTheGroupedPathWhileTheLoadedRanksAreHigh) {
  const LayerWeights weights = random_layer(tensors, kSceneSizes);
  LayerRig rig(backend(), kSceneConfig, weights);
  const FixedBatch fixed(tensors, rig.layer, 1);
  const auto kernels = [&] { return Graph(fixed.stream, [&] { fixed.forward(rig.layer, fixed.stream); }).nodes(); };
  const int low = rig.layer.adapters().load(random_adapter(tensors, weights, 8));
  const auto own_kernels = kernels();
  const int high = rig.layer.adapters().load(random_adapter(tensors, weights, 96));
  EXPECT_EQ(kernels(), own_kernels);
  rig.layer.adapters().unload(low);
  EXPECT_EQ(kernels(), own_kernels - 1);
  rig.layer.adapters().unload(high);
  EXPECT_EQ(kernels(), own_kernels);
}

// The kernels overlap, and take whatever is not a sentinel for a result. The second sizes are too large to share SMs.
TEST_P(GemvTest, TakesNothingThatEarlierCallsLeftInTheWorkspace) {
  constexpr int kTokens = 6;
  constexpr int kTopK = 4;
  for (const Sizes& sizes : {Sizes{.experts = 5, .hidden = 2048, .width = 100, .shared_width = 72},
                             Sizes{.experts = 4, .hidden = 2048, .width = 1096}}) {
    const LayerWeights weights = random_experts(sizes);
    ExpertsRig rig(backend(), {.top_k = kTopK}, weights);
    for (const std::int64_t rank : {8, 40}) rig.experts.adapters().load(random_adapter(tensors, weights, rank));
    const Device gpu = rig.experts.device();
    const Batch all{tensors.to(gpu, tensors.random(sizes.dtype, {kTokens, sizes.hidden})),
                    tensors.to(gpu, random_routing(tensors, kTokens, kTopK, sizes.experts)),
                    {tensors.to(gpu, tensors.ids({kTokens}, {0, 1, 1, -1, 0, 1}))}};
    const TensorView together = rig.run(all);
    const TensorView output = tensors.dirty(together.dtype, {kTokens, sizes.hidden}, gpu);
    const Workspace workspace = tensors.workspace(rig.experts.workspace_bytes(1), gpu);
    const OwnStream stream;
    const Graph graph(stream, [&] {
      for (std::int64_t token = 0; token < kTokens; ++token) {
        Batch alone = token_of(all, token);
        alone.output = output.slice(0, token, 1);
        rig.experts.forward(alone, workspace, stream);
      }
    });
    EXPECT_EQ(graph.nodes(), 4 * kTokens);
    for (int replay = 0; replay < 3; ++replay) {
      graph.replay();
      EXPECT_TRUE(identical(output, together)) << sizes.width;
    }
  }
}

TEST_P(GemvTest, HasItsBitsWithFp8Activations) {
  for (const char* coding : {"fp8_block", "fp8_row", "fp8_tensor"}) {
    for (const DType dtype : {DType::kBF16, DType::kF16}) {
      expect_same_bits_alone({.experts = 4, .hidden = 1101, .width = 200, .dtype = dtype, .shared_width = 136}, 2,
                             coding, {8, 40}, {.fp8_activations = true});
    }
  }
}

// A team then has several parts, and its ring of stages goes round many times.
TEST_P(GemvTest, HasItsBitsWithMorePartsThanTeams) {
  for (const char* coding : {"", "int4", "int4_act_order", "fp8_block"}) {
    const Options options{.fp8_activations = coding == std::string("fp8_block")};
    expect_same_bits_alone({.experts = 12, .hidden = 4200, .width = 72, .shared_width = 200}, 12, coding,
                           {4, 8, 16, 200}, options);
    expect_same_bits_alone({.experts = 12, .hidden = 72, .width = 4200}, 12, coding, {4, 8, 16, 200}, options);
  }
}

TEST_P(GemvTest, HasItsBitsWhenItIsTooLongForSharedMemory) {
  for (const std::int64_t hidden : {40'000, 120'000}) {
    expect_same_bits_alone({.experts = 2, .hidden = hidden, .width = 8}, 2, "", {4});
  }
}

TEST_P(GemvTest, HasItsBitsWithTheMostChoices) {
  for (const int top_k : {kMaxTopK - 1, kMaxTopK}) {
    expect_same_bits_alone({.experts = kMaxTopK, .hidden = 72, .width = 40, .shared_width = 24}, top_k, "", {4});
  }
}

TEST_P(GemvTest, WildIdsSpoilTheTokenAndSetTheirBits) {
  const LayerWeights weights = random_experts({});
  ExpertsRig rig(backend(), {.top_k = 2}, weights, {.max_adapters = 4});
  rig.experts.adapters().load(random_adapter(tensors, weights, 8));
  const TensorView input = tensors.random(DType::kBF16, {1, Sizes{}.hidden});
  const auto run = [&](std::int64_t expert, std::int64_t adapter) {
    return rig.run({input,
                    {tensors.ids({1, 2}, {3, expert}, DType::kI64), tensors.filled(DType::kF32, {1, 2}, 0.5F)},
                    {tensors.ids({1}, {adapter}, DType::kI64)}});
  };
  for (const std::int64_t wild : Shape{8, -2, std::int64_t{1} << 32}) {
    EXPECT_EQ(nan_rows(run(wild, 0)), Shape{0}) << wild;
    EXPECT_EQ(rig.experts.take_faults(), kBadExpertId) << wild;
  }
  for (const std::int64_t wild : Shape{1, 4, -2, std::int64_t{1} << 32}) {
    EXPECT_EQ(nan_rows(run(5, wild)), Shape{0}) << wild;
    EXPECT_EQ(rig.experts.take_faults(), kBadAdapterId) << wild;
  }
}

MOIETY_ON_BACKENDS(GemvTest, "cuda");

}  // namespace
}  // namespace moiety::test
