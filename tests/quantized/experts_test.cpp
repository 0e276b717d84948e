// Experts over quantised tensors that the caller owns. tests/properties checks their accuracy and their bits.
#include <cmath>
#include <limits>

#include "core/numeric.hpp"
#include "layer/scene.hpp"
#include "moiety/backend.hpp"
#include "support/quantized.hpp"

namespace moiety::test {
namespace {

class QuantizedExperts : public SceneTest {
 protected:
  // The scene with new weights of one coding.
  void use(const std::string& coding, const Sizes& sizes = {.experts = 3, .hidden = 160, .width = 72}) {
    set_scene(sizes, 8);
    encode_randomly(tensors, weights, {coding_called(coding)});
  }

  TensorView bytes(const Shape& shape, const std::vector<std::int64_t>& values, DType dtype = DType::kU8) {
    TensorView view = tensors.ids(shape, values, DType::kU8);
    view.dtype = dtype;
    return view;
  }
};

TEST_P(QuantizedExperts, EachFormatMeansWhatItsDefinitionSays) {
  // The output is the square of up's first weight row times the input, as down is [[1], [0], [0]].
  config = {.top_k = 1, .activation = {.kind = ActivationKind::kRelu2}};
  batch = {.input = tensors.floats({1, 3}, {1, 2, 4}),
           .routing = {tensors.ids({1, 1}, {0}), tensors.floats({1, 1}, {1})}};
  const auto expect_sum = [&](WeightFormat format, const TensorView& codes, Quantization form, float sum) {
    form.format = format;
    form.in = form.group_size = 3;
    weights = {.routed = {.up = {codes, {}, form}, .down = {tensors.floats({1, 3, 1}, {1, 0, 0}, DType::kBF16)}}};
    EXPECT_TRUE(near(make_rig().run(batch), {sum * sum, 0, 0}, 0.01)) << name_of(format);
  };
  const TensorView half = tensors.floats({1, 1, 1}, {0.5F});
  using enum WeightFormat;
  expect_sum(kInt4, bytes({1, 1, 2}, {0xF1, 0x7A}), {.scales = half}, (-7 + 2 * 7 + 4 * 2) * 0.5F);
  expect_sum(kInt4, bytes({1, 1, 2}, {0xF1, 0x7A}), {.scales = half, .zeros = bytes({1, 1, 1}, {3})},
             (-2 + 2 * 12 + 4 * 7) * 0.5F);
  expect_sum(kInt8, bytes({1, 1, 3}, {0, 255, 130}), {.scales = half}, (-128 + 2 * 127 + 4 * 2) * 0.5F);
  expect_sum(kFp8, bytes({1, 1, 3}, {0xC4, 0x38, 0x51}, DType::kF8E4M3), {.scales = half}, (-3 + 2 * 1 + 4 * 9) * 0.5F);
  expect_sum(kFp4, bytes({1, 1, 2}, {0x7B, 0x01}), {.scales = bytes({1, 1, 1}, {128}, DType::kF8E8M0)},
             (-1.5F + 2 * 6 + 4 * 0.5F) * 2);
  expect_sum(kFp4, bytes({1, 1, 2}, {0x7B, 0x01}),
             {.scales = bytes({1, 1, 1}, {0x44}, DType::kF8E4M3), .global_scale = tensors.floats({1}, {0.25F})},
             (-1.5F + 2 * 6 + 4 * 0.5F) * 3 * 0.25F);
}

TEST_P(QuantizedExperts, SlotsDoNotChangeTheBaseModel) {
  use("int4");
  options.max_adapters = 0;
  const TensorView without = tensors.clone(make_rig().run(batch), DType::kF32);
  options.max_adapters = 4;
  options.max_rank = 64;
  ExpertsRig rig = make_rig();
  rig.experts.adapters().load(make_adapter(64));
  EXPECT_TRUE(same_bits(rig.run(using_adapters({-1})), without));
}

TEST_P(QuantizedExperts, PaddingRowsLeaveRealRowsAlone) {
  for (const Coding& coding : all_codings()) {
    if (is_gpu(backend()) && !suits_gpu({coding})) continue;
    use(coding.name, {.experts = 2, .hidden = 48, .width = 40});
    batch = {.input = tensors.random(DType::kBF16, {64, 48}), .routing = random_routing(tensors, 64, 2, 2)};
    ExpertsRig rig = make_rig();
    const auto padded_with = [&](float value) {
      fill(batch.input.slice(0, 8, 56), value);
      return rig.run(batch).slice(0, 0, 8);
    };
    const TensorView expected = padded_with(0);
    EXPECT_TRUE(same_bits(padded_with(std::numeric_limits<float>::quiet_NaN()), expected)) << coding.name;
    EXPECT_TRUE(same_bits(padded_with(1e30F), expected)) << coding.name;
  }
}

TEST_P(QuantizedExperts, AdaptersSeeTheInputAtAnySize) {
  for (const float size : {0.01F, 100.F}) {
    use("fp8_block");
    batch.input = tensors.random(DType::kBF16, shape_of(batch.input), size);
    expect_like_reference({make_adapter()});
  }
}

TEST_P(QuantizedExperts, EveryFormatKeepsTheClamp) {
  config = {.top_k = 1, .activation = {.limit = 10}};
  for (const Coding& coding : all_codings()) {
    if (is_gpu(backend()) && !suits_gpu({coding})) continue;
    // With no input, gate is 20 and up is -30, so each activation is -100 and not -600.
    use(coding.name, {.experts = 1, .hidden = 40, .width = 40});
    fill(batch.input, 0);
    fill(batch.routing.weights, 1);
    weights.routed.gate.bias = tensors.filled(DType::kF32, {1, 40}, 20);
    weights.routed.up.bias = tensors.filled(DType::kF32, {1, 40}, -30);
    const std::vector<float> down = values_of(dequantized(tensors, weights.routed.down));
    std::vector<float> row(40);
    for (std::size_t i = 0; i < down.size(); ++i) row[i / 40] += -100 * down[i];
    const TensorView expected = tensors.floats({40}, row).repeat(0, 8);
    ExpertsRig rig = make_rig();
    rig.experts.adapters().load(make_adapter(8, {Target::kGate, Target::kUp}));
    EXPECT_LE(token_error(rig.run(using_adapters({0, -1})), expected), kTolerance) << coding.name;
  }
}

TEST_P(QuantizedExperts, FollowTheirTensorsWhenTold) {
  for (const std::string coding : {"int4_zeros", "int4_act_order"}) {
    use(coding);
    ExpertsRig rig = make_rig();
    const TensorView before = rig.run(batch);
    Projection other = random_layer(tensors, {.experts = 3, .hidden = 160, .width = 72}).routed.up;
    encode_randomly(tensors, other, coding_called(coding));
    const Projection& held = rig.weights.routed.up;
    copy(held.weight, other.weight);
    copy(held.quantization.scales, other.quantization.scales);
    copy(held.quantization.zeros, other.quantization.zeros);
    if (other.quantization.group_index.defined()) copy(held.quantization.group_index, other.quantization.group_index);
    rig.experts.weights_changed();
    weights.routed.up = other;
    EXPECT_TRUE(same_bits(rig.run(batch), make_rig().run(batch))) << coding;
    EXPECT_FALSE(same_bits(rig.run(batch), before)) << coding;
  }
}

TEST_P(QuantizedExperts, TakeFp8InputWithItsScales) {
  use("fp8_block");
  for (const auto& [groups, hooked] : {std::pair{1, false}, {2, false}, {2, true}}) {
    options.adapters_as_hooks = hooked;
    ExpertsRig rig = make_rig();
    rig.experts.adapters().load(make_adapter());
    Projection input{tensors.dirty(DType::kBF16, {1, 8, 160})};
    encode_randomly(tensors, input, {"input", WeightFormat::kFp8, groups == 1 ? 0 : 128, DType::kF32});
    Batch plain = using_adapters({0, -1});
    plain.input = dequantized(tensors, input).select(0, 0);
    if (is_gpu(backend())) plain.input = tensors.clone(plain.input, DType::kBF16);
    Batch scaled = plain;
    scaled.input = input.weight.select(0, 0);
    scaled.input_scales = input.quantization.scales.select(0, 0);
    EXPECT_LE(token_error(rig.run(scaled), rig.run(plain)), 1e-6);

    plain.input_scales = scaled.input_scales;
    EXPECT_TRUE(throws("input_scales: only an input of f8_e4m3", [&] { rig.run(plain); }));
    scaled.input_scales = tensors.filled(DType::kF32, {8, 5}, 1);
    EXPECT_TRUE(throws("input_scales: expected shape [8, 2], got [8, 5]", [&] { rig.run(scaled); }));
    scaled.input_scales = {};
    EXPECT_TRUE(throws("input_scales: expected a tensor", [&] { rig.run(scaled); }));
  }
}

TEST_P(QuantizedExperts, RefuseTensorsThatDoNotFit) {
  const auto refuses = [&](const std::string& part, const auto& change, ErrorCode code = ErrorCode::kInvalidArgument) {
    use("int4_act_order");
    change(weights.routed.up, weights.routed.up.quantization);
    EXPECT_TRUE(throws(
        "routed.up." + part, [&] { make_rig(); }, code));
  };
  using Q = Quantization;
  refuses("weight: expected shape [3, 72, 160]", [](Projection&, Q& form) { form.format = WeightFormat::kInt8; });
  refuses("weight: expected f8_e4m3, got u8", [](Projection&, Q& form) { form.format = WeightFormat::kFp8; });
  refuses("format", [](Projection&, Q& form) { form.format = static_cast<WeightFormat>(9); });
  refuses("in: expected 160", [](Projection&, Q& form) { form.in = 159; });
  refuses("dtype: expected f32", [](Projection&, Q& form) { form.dtype = DType::kU8; });
  refuses("weight: it is for f16", [](Projection&, Q& form) { form.dtype = DType::kF16; });
  refuses("group_size: expected 1 to", [](Projection&, Q& form) { form.group_size = 0; });
  refuses("block_rows: expected 1 to", [](Projection&, Q& form) { form.block_rows = 0; });
  refuses("scales: expected shape [3, 72, 3]", [](Projection&, Q& form) { form.group_size = 64; });
  refuses("scales: expected a tensor", [](Projection&, Q& form) { form.scales = {}; });
  refuses("scales: expected f32, f16, bf16, f8", [](Projection&, Q& form) { form.scales = form.zeros; });
  refuses("zeros: expected u8", [](Projection&, Q& form) { form.zeros = form.scales; });
  refuses("global_scale: expected shape [3]", [](Projection&, Q& form) { form.global_scale = form.scales; });
  refuses("group_index: for expert 0, it names group 5", [&](Projection&, Q& form) {
    form.group_index = tensors.random_ids({3, 160}, 5, 5);
  });
  refuses("group_index: for expert 0, it puts 160 inputs in group 0", [&](Projection&, Q& form) {
    form.group_index = tensors.random_ids({3, 160}, 0, 0);
  });
  refuses("scales: plain weights have none", [&](Projection& up, Q& form) {
    up.weight = tensors.random(DType::kBF16, {3, 72, 160});
    form.format = WeightFormat::kPlain;
  });
  constexpr ErrorCode kLacking = ErrorCode::kUnsupported;
  refuses(
      "group_size: expected a multiple of 16", [](Projection&, Q& form) { form.group_size = 40; }, kLacking);
  refuses(
      "zeros: only int4 and int8", [](Projection&, Q& form) { form.format = WeightFormat::kFp4; }, kLacking);
}

TEST_P(QuantizedExperts, RefuseAnOrderThatGoesBad) {
  use("int4_act_order");
  ExpertsRig rig = make_rig();
  copy(rig.weights.routed.down.quantization.group_index, tensors.random_ids({3, 72}, -1, -1));
  EXPECT_TRUE(throws("routed.down.group_index: for expert 0", [&] { rig.experts.weights_changed(); }));
}

TEST_P(QuantizedExperts, RefuseFp8ActivationsWhereTheyCannotApply) {
  options.fp8_activations = true;
  EXPECT_TRUE(throws("fp8_activations: they need FP8 weights", [&] { make_rig(); }));
  if (is_gpu(backend())) return;
  use("fp8_block");
  EXPECT_TRUE(throws(
      "weight-only, and has no fp8_activations", [&] { make_rig(); }, ErrorCode::kUnsupported));
}

MOIETY_ON_EVERY_BACKEND(QuantizedExperts);

TEST(RegisteredBackend, IsNotOfferedQuantizedWeightsUnlessItAsks) {
  struct Willing : Backend {
    std::string name() const override { return "willing"; }
    std::optional<std::string> why_not(const Problem& /*problem*/) const override { return std::nullopt; }
    std::unique_ptr<Runner> prepare(const Problem& /*problem*/) const override { return nullptr; }
  };
  register_backend(std::make_shared<Willing>());
  Tensors tensors;
  LayerWeights weights = random_layer(tensors, {.experts = 2, .hidden = 32, .width = 32});
  encode_randomly(tensors, weights.routed.up, coding_called("mxfp4"));
  EXPECT_TRUE(throws(
      "cannot read fp4 weights", [&] { ExpertsRig("willing", {.top_k = 1}, weights); }, ErrorCode::kUnsupported));
}

}  // namespace
}  // namespace moiety::test
