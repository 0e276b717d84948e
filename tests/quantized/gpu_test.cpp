// What only the GPU does with quantised weights: FP8 activations, and repacking.
#include <limits>

#include "backends/backends.hpp"
#include "layer/scene.hpp"
#include "support/quantized.hpp"
#include "support/variable.hpp"

namespace moiety::test {
namespace {

// Two roundings to E4M3, of about 3% each in the mean.
constexpr double kFp8Tolerance = 0.08;

class QuantizedOnGpu : public SceneTest {
 protected:
  void use(const std::string& coding, const Sizes& sizes, std::int64_t tokens) {
    set_scene(sizes, tokens);
    encode_randomly(tensors, weights, {coding_called(coding)});
  }

  TensorView reference_output(const Adapter& adapter, const Batch& call) {
    ExpertsRig rig("reference", config, weights);
    rig.experts.adapters().load(adapter);
    return tensors.clone(rig.run(call), DType::kF32);
  }
};

TEST_P(QuantizedOnGpu, Fp8ActivationsAgreeWithTheReference) {
  options.fp8_activations = true;
  for (const std::string coding : {"fp8_block", "fp8_row", "fp8_tensor"}) {
    for (const auto& [tokens, dtype, hooked] : {std::tuple{5, DType::kBF16, false},
                                                {90, DType::kF16, false},
                                                {300, DType::kBF16, false},
                                                {40, DType::kBF16, true}}) {
      use(coding, {.experts = 4, .hidden = tokens == 5 ? 1101 : 264, .width = 200, .dtype = dtype, .shared_width = 136},
          tokens);
      options.adapters_as_hooks = hooked;
      const Adapter adapter = make_adapter();
      ExpertsRig rig = make_rig();
      rig.experts.adapters().load(adapter);
      const Batch call = using_adapters({0, -1});
      const double error = token_error(rig.run(call), reference_output(adapter, call));
      EXPECT_LE(error, kFp8Tolerance) << coding << ", " << tokens << " tokens";
      EXPECT_GT(error, kTolerance / 2) << "the activations were not rounded: " << coding << ", " << tokens;
    }
  }
}

TEST_P(QuantizedOnGpu, Fp8ActivationsReadTheWeightsInPlace) {
  options.fp8_activations = true;
  use("fp8_block", {.experts = 3, .hidden = 384, .width = 256}, 20);
  encode_randomly(tensors,
                  weights.routed.up = random_layer(tensors, {.experts = 3, .hidden = 384, .width = 256}).routed.up,
                  coding_called("fp8_row"));
  const Adapter adapter = make_adapter();
  const Batch call = using_adapters({0, -1});
  const LayerWeights placed = tensors.to(device(), weights);
  // The same two tensors in both roles, so that gate lies first in memory once, and once second.
  for (ExpertWeights routed : {placed.routed, {placed.routed.up, placed.routed.gate, placed.routed.down}}) {
    weights.routed = routed;
    ExpertsRig rig = make_rig();
    EXPECT_LT(rig.experts.copied_bytes(), 3 * 384 * 256 / 10);
    rig.experts.adapters().load(adapter);
    for (const float scale : {0.F, 0.003F}) {
      if (scale > 0)
        copy(routed.down.quantization.scales,
             tensors.random(DType::kF32, shape_of(routed.down.quantization.scales), scale));
      rig.experts.weights_changed();
      weights = tensors.to({}, rig.weights);
      EXPECT_LE(token_error(rig.run(call), reference_output(adapter, call)), kFp8Tolerance);
    }
  }
}

TEST_P(QuantizedOnGpu, AdaptersSeeUnroundedActivations) {
  options.fp8_activations = true;
  for (const float size : {0.01F, 100.F}) {
    // With base weights of zero, the adapter is the whole output.
    use("fp8_block", {.experts = 3, .hidden = 256, .width = 128}, 16);
    for (const Projection* projection : {&weights.routed.gate, &weights.routed.up, &weights.routed.down}) {
      fill(projection->quantization.scales, 0);
    }
    batch.input = tensors.random(DType::kBF16, shape_of(batch.input), size);
    const Adapter adapter = make_adapter(32);
    ExpertsRig rig = make_rig();
    rig.experts.adapters().load(adapter);
    const Batch call = using_adapters({0});
    EXPECT_LE(token_error(rig.run(call), reference_output(adapter, call)), kTolerance) << size;
  }
}

TEST_P(QuantizedOnGpu, Fp8ActivationsKeepATokensBitsInAnyBatch) {
  options.fp8_activations = true;
  use("fp8_block", {.experts = 4, .hidden = 384, .width = 256}, 400);
  ExpertsRig rig = make_rig();
  rig.experts.adapters().load(make_adapter());
  const Batch all = using_adapters({0, -1, 0});
  const auto first_rows = [&](std::int64_t tokens) {
    const auto cut = [&](const TensorView& view) { return view.slice(0, 0, tokens); };
    return rig.run({cut(all.input), {cut(all.routing.ids), cut(all.routing.weights)}, {cut(all.adapters.ids)}})
        .slice(0, 0, 3);
  };
  const TensorView expected = first_rows(3);
  for (const float padding : {1.F, 0.F, std::numeric_limits<float>::quiet_NaN(), 1e30F}) {
    fill(all.input.slice(0, 3, 397), padding);
    for (const std::int64_t tokens : {30, 100, 400}) {
      EXPECT_TRUE(same_bits(first_rows(tokens), expected)) << tokens << " tokens, padded with " << padding;
    }
  }
}

TEST_P(QuantizedOnGpu, GateAndUpInOneOrderAgreeWithTheReference) {
  for (const std::int64_t tokens : {3, 100, 300}) {
    use("int4_act_order", {.experts = 4, .hidden = 200, .width = 136}, tokens);
    weights.routed.up.quantization.group_index = weights.routed.gate.quantization.group_index;
    expect_like_reference({make_adapter()});
  }
}

TEST_P(QuantizedOnGpu, EveryTileShapeGivesTheSameBits) {
  for (const Coding& coding : all_codings()) {
    if (!suits_gpu({coding})) continue;
    use(coding.name, {.experts = 3, .hidden = 328, .width = 136, .biased = true, .shared_width = 72}, 70);
    const std::vector<Adapter> adapters{make_adapter(8), make_adapter(88)};
    const Batch call = using_adapters({0, -1, 1});
    const auto output_with = [&](const std::string& backend, const std::string& tile, const char* shared_kb = "") {
      const ScopedVariable forced("MOIETY_CUDA_TILE", tile);
      const ScopedVariable room("MOIETY_CUDA_SHARED_KB", shared_kb);
      ExpertsRig rig(backend, config, weights, options);
      for (const Adapter& adapter : adapters) rig.experts.adapters().load(adapter);
      return tensors.clone(rig.run(call), DType::kF32);
    };
    const TensorView expected = output_with("cuda", "");
    for (const char* backend : {"cuda", "cuda-sm80"}) {
      for (const std::string& tile : cuda_tile_names(backend, {.device = device(), .routed = weights.routed})) {
        EXPECT_TRUE(same_bits(output_with(backend, tile), expected)) << coding.name << " in " << tile;
        EXPECT_TRUE(same_bits(output_with(backend, tile, "99"), expected)) << coding.name << " in small " << tile;
      }
    }
  }
}

TEST_P(QuantizedOnGpu, EveryTileShapeGivesTheSameBitsWithFp8Activations) {
  options.fp8_activations = true;
  for (const auto& [coding, tiles] : {std::pair{"fp8_block", 3U}, {"fp8_tensor", 3U}, {"fp8_row", 2U}}) {
    // Ten k-tiles, so that the scales are loaded several times, and more rows than any tile has.
    use(coding, {.experts = 3, .hidden = 1160, .width = 328, .biased = true, .shared_width = 72}, 301);
    const Adapter adapter = make_adapter(24);
    const Batch call = using_adapters({0, -1});
    const auto output_with = [&](const std::string& tile) {
      const ScopedVariable forced("MOIETY_CUDA_TILE", tile);
      ExpertsRig rig = make_rig();
      rig.experts.adapters().load(adapter);
      return tensors.clone(rig.run(call), DType::kF32);
    };
    const std::vector<std::string> names = cuda_tile_names(
        "cuda", {.device = device(), .routed = weights.routed, .shared = weights.shared, .fp8_activations = true});
    EXPECT_EQ(names.size(), tiles) << coding;
    const TensorView expected = output_with("");
    EXPECT_LE(token_error(expected, reference_output(adapter, call)), kFp8Tolerance) << coding;
    for (const std::string& tile : names)
      EXPECT_TRUE(same_bits(output_with(tile), expected)) << coding << " in " << tile;
  }
}

TEST_P(QuantizedOnGpu, RepackedWeightsAreLittleLargerThanACheckpoints) {
  // Bits for each weight on disk, with its share of the scales and zero points.
  for (const auto& [coding, bits] : {std::pair{"int4", 4 + 16. / 128},
                                     {"int4_zeros", 4 + 20. / 32},
                                     {"int4_act_order", 4 + 20. / 32},
                                     {"int8_row_zeros", 8.},
                                     {"fp8_block", 8.},
                                     {"mxfp4", 4 + 8. / 32},
                                     {"nvfp4", 4 + 8. / 16}}) {
    use(coding, {.experts = 2, .hidden = 2880, .width = 768}, 1);
    EXPECT_LE(make_rig().experts.copied_bytes(), 1.1 * bits / 8 * 2 * 3 * 2880 * 768) << coding;
  }
}

TEST_P(QuantizedOnGpu, ALoadedLayerKeepsOnlyTheRepackedWeights) {
  LoadOptions load;
  load.backend = backend();
  const Layer layer = Layer::load("tests/cases/quant_awq4_g64/model", 0, load);
  EXPECT_EQ(layer.weights().routed.up.weight.data, nullptr);
  EXPECT_GT(layer.copied_bytes(), 0);
}

TEST_P(QuantizedOnGpu, RefusesWhatItLacksByName) {
  use("int4", {}, 1);
  encode_randomly(tensors, weights.routed.up = random_layer(tensors).routed.up, coding_called("int8"));
  EXPECT_TRUE(throws(
      "gate and up in one format, and they are int4 and int8", [&] { make_rig(); }, ErrorCode::kUnsupported));

  use("int8_by_sixteens", {}, 1);
  EXPECT_TRUE(throws(
      "a multiple of 32 inputs, not 48", [&] { make_rig(); }, ErrorCode::kUnsupported));

  set_scene({});
  encode_randomly(tensors, weights, {{"fp8_small_groups", WeightFormat::kFp8, 64}});
  options.fp8_activations = true;
  EXPECT_TRUE(throws(
      "a multiple of 128 inputs, not 64", [&] { make_rig(); }, ErrorCode::kUnsupported));
}

MOIETY_ON_BACKENDS(QuantizedOnGpu, "cuda");

}  // namespace
}  // namespace moiety::test
