// A batch of one token has kernels of its own. The properties compare them at small sizes, with 16-bit activations.
#include "cuda/scene.hpp"
#include "support/quantized.hpp"
#include "support/variable.hpp"

namespace moiety::test {
namespace {

class LoneTokenTest : public BackendTest {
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
      const auto own = [&](const TensorView& view) { return view.slice(0, token, 1); };
      const Batch alone{own(all.input), {own(all.routing.ids), own(all.routing.weights)}, {own(all.adapters.ids)}};
      EXPECT_TRUE(identical(rig.run(alone), own(together))) << "token " << token;
    }
  }
};

TEST_P(LoneTokenTest, TakesFourKernelsInPlaceOfThreeUnlessATileIsForced) {
  const LayerWeights weights = random_layer(tensors, kSceneSizes);
  const auto kernels_with = [&](const char* tile) {
    const ScopedVariable forced("MOIETY_CUDA_TILE", tile);
    const LayerRig rig(backend(), kSceneConfig, weights);
    const FixedBatch fixed(tensors, rig.layer, 1);
    return Graph(fixed.stream, [&] { fixed.forward(rig.layer, fixed.stream); }).nodes();
  };
  EXPECT_EQ(kernels_with(""), kernels_with("16x128") + 1);
}

TEST_P(LoneTokenTest, HasItsBitsWithFp8Activations) {
  for (const char* coding : {"fp8_block", "fp8_row", "fp8_tensor"}) {
    for (const DType dtype : {DType::kBF16, DType::kF16}) {
      expect_same_bits_alone({.experts = 4, .hidden = 1101, .width = 200, .dtype = dtype, .shared_width = 136}, 2,
                             coding, {8, 40}, {.fp8_activations = true});
    }
  }
}

// A block then has several parts, and its ring of stages goes round many times.
TEST_P(LoneTokenTest, HasItsBitsWithMorePartsThanBlocks) {
  for (const char* coding : {"", "int4", "int4_act_order", "fp8_block"}) {
    const Options options{.fp8_activations = coding == std::string("fp8_block")};
    expect_same_bits_alone({.experts = 12, .hidden = 4200, .width = 72, .shared_width = 200}, 12, coding, {16, 200},
                           options);
    expect_same_bits_alone({.experts = 12, .hidden = 72, .width = 4200}, 12, coding, {16, 200}, options);
  }
}

TEST_P(LoneTokenTest, HasItsBitsWhenItIsTooLongForSharedMemory) {
  for (const std::int64_t hidden : {60'000, 120'000}) {
    expect_same_bits_alone({.experts = 2, .hidden = hidden, .width = 8}, 2, "", {4});
  }
}

TEST_P(LoneTokenTest, HasItsBitsWithTheMostChoices) {
  for (const int top_k : {kMaxTopK - 1, kMaxTopK}) {
    expect_same_bits_alone({.experts = kMaxTopK, .hidden = 72, .width = 40, .shared_width = 24}, top_k, "", {4});
  }
}

TEST_P(LoneTokenTest, WildIdsCountAsNoneAndSetTheirBits) {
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
    EXPECT_TRUE(identical(run(wild, 0), run(-1, 0))) << wild;
    EXPECT_EQ(rig.experts.take_faults(), kBadExpertId) << wild;
  }
  for (const std::int64_t wild : Shape{1, 4, -2, std::int64_t{1} << 32}) {
    EXPECT_TRUE(identical(run(5, wild), run(5, -1))) << wild;
    EXPECT_EQ(rig.experts.take_faults(), kBadAdapterId) << wild;
  }
}

MOIETY_ON_BACKENDS(LoneTokenTest, "cuda");

}  // namespace
}  // namespace moiety::test
