// Round-to-nearest quantisation, and the 8-bit floats.
#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "core/weight_reader.hpp"
#include "formats/drafts.hpp"
#include "support/backends.hpp"
#include "support/quantized.hpp"

namespace moiety::test {
namespace {

using enum WeightFormat;

TEST(Float8, E4M3RoundsToNearestEvenAndSaturates) {
  for (int code = 0; code < 0x7F; ++code) {
    const int exponent = code >> 3;
    const float value = std::ldexp(static_cast<float>(code % 8 + (exponent > 0 ? 8 : 0)), std::max(exponent, 1) - 10);
    ASSERT_EQ(from_e4m3(code), value);
    ASSERT_EQ(from_e4m3(code | 0x80), -value);
    ASSERT_EQ(to_e4m3(-value), code | 0x80);
    if (code == 0) continue;
    const float middle = (from_e4m3(code - 1) + value) / 2;
    ASSERT_EQ(to_e4m3(middle), code & ~1);
    ASSERT_EQ(to_e4m3(std::nextafter(middle, 0.F)), code - 1);
    ASSERT_EQ(to_e4m3(std::nextafter(middle, value)), code);
  }
  EXPECT_EQ(from_e4m3(to_e4m3(std::numeric_limits<float>::infinity())), 448);
  EXPECT_TRUE(std::isnan(from_e4m3(to_e4m3(std::nanf("")))));
}

TEST(Float8, E8M0IsAPowerOfTwo) {
  for (int code = 0; code < 255; ++code) ASSERT_EQ(from_e8m0(code), std::ldexp(1.F, code - 127));
  EXPECT_TRUE(std::isnan(from_e8m0(255)));
}

using Quantize = BackendTest;

TEST_P(Quantize, CopiesMoveFloat8AsBytes) {
  Projection projection{tensors.dirty(DType::kBF16, {2, 5, 19})};
  encode_randomly(tensors, projection, coding_called("fp8_row"));
  const TensorView there = tensors.clone(projection.weight.transpose(1, 2), DType::kF8E4M3, device());
  EXPECT_TRUE(same_bits(tensors.clone(there.transpose(1, 2), DType::kF8E4M3), projection.weight));
  EXPECT_TRUE(throws("cannot convert f8_e4m3 to u8", [&] { tensors.clone(there, DType::kU8); }));
  EXPECT_TRUE(throws("cannot convert f8_e4m3 to f32", [&] { tensors.clone(there, DType::kF32); }));
}

// Half a step of the finest grid that reaches the largest magnitude among the values that share a scale.
void expect_within_bound(const TensorView& weight, const Projection& projection, WeightFormat format) {
  const WeightReader reader(projection);
  const std::vector<float> values = values_of(weight);
  const auto [experts, out, in, unused] = weight.shape;
  const auto cell_of = [&, out = out, in = in](std::int64_t i) {
    return reader.scales.offset(i / in / out, i / in % out / reader.block_rows, i % in / reader.group_size);
  };
  std::vector<double> largest(projection.quantization.scales.elements());
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    largest[cell_of(i)] = std::max<double>(largest[cell_of(i)], std::abs(values[i]));
  }
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    const double reach = largest[cell_of(i)];
    const double bound = format == kFp8 ? std::max<double>(std::abs(values[i]) / 16, reach / 448 / 1024)
                                        : reach / (format == kInt4 ? 15 : 255);
    // A scale of 16 bits is rounded up.
    const double slack = format != kFp8 && weight.dtype == DType::kF16 ? 0x1p-25 : 0;
    ASSERT_LE(std::abs(reader.value(i / in / out, i / in % out, i % in) - values[i]), bound * 1.008 + slack) << i;
  }
}

TEST_P(Quantize, ErrsByAtMostHalfAStep) {
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
    // Transposed, with partial groups, and with rows of very different sizes.
    const TensorView weight = tensors.random(dtype, {2, 75, 140}).transpose(1, 2);
    fill(weight.select(1, 0), 0);
    copy(weight.select(1, 1), tensors.random(dtype, {2, 75}, 1e-6F));
    copy(weight.select(1, 2), tensors.random(dtype, {2, 75}, 3e4F));
    fill(weight.select(1, 3), -0.3F);  // all on one side of zero
    fill(weight.select(1, 4), 0.3F);
    for (const QuantizeOptions options : {QuantizeOptions{kInt4, 32}, {kInt4, 0}, {kInt8, 64}, {kFp8, 32}, {kFp8, 0}}) {
      const QuantizedProjection result = quantize(tensors.to(device(), weight), options);
      EXPECT_EQ(result.projection.weight, result.weight.view());
      EXPECT_EQ(result.projection.quantization.scales, result.scales.view());
      EXPECT_EQ(result.weight.view().device, device());
      EXPECT_EQ(result.projection.dtype(), dtype);
      const std::int64_t groups = options.group_size == 0 ? 1 : ceil_div(75, options.group_size);
      const std::int64_t rows = options.format == kFp8 && options.group_size > 0 ? 5 : 140;
      ASSERT_EQ(shape_of(result.scales), (Shape{2, rows, groups}));
      expect_within_bound(weight, tensors.to({}, result.projection), options.format);
    }
  }
}

TEST(Int4Search, LosesLessThanASymmetricGrid) {
  constexpr std::int64_t kGroup = 128;
  Tensors tensors;
  std::mt19937 random(1);
  // The shift shows what the zero points gain.
  for (const auto& [mean, most] : {std::pair(0.F, 0.85), {1.F, 0.5}}) {
    const TensorView weight = tensors.dirty(DType::kF32, {1, 64, kGroup});
    const std::span values(static_cast<float*>(weight.data), weight.elements());
    std::ranges::generate(values,
                          [&, normal = std::normal_distribution(mean, 1.F)]() mutable { return normal(random); });
    const QuantizedProjection result = quantize(weight, {kInt4, kGroup});
    EXPECT_EQ(result.projection.quantization.zeros, result.zeros.view());
    const WeightReader reader(result.projection);
    double searched = 0;
    double symmetric = 0;
    for (std::int64_t row = 0; row < weight.shape[1]; ++row) {
      const std::span group = values.subspan(row * kGroup, kGroup);
      const double step = std::max(std::ranges::max(group), -std::ranges::min(group)) / 7.5;
      for (std::int64_t i = 0; i < kGroup; ++i) {
        searched += std::pow(reader.value(0, row, i) - group[i], 2);
        symmetric += std::pow(std::clamp(std::round(group[i] / step), -8., 7.) * step - group[i], 2);
      }
    }
    EXPECT_LT(searched, most * symmetric) << mean;
  }
}

TEST(QuantizeOptions, EachFormatHasItsOwnGroupSize) {
  Tensors tensors;
  const TensorView weight = tensors.random(DType::kBF16, {1, 4, 256});
  for (const WeightFormat format : {kInt4, kInt8, kFp8}) {
    EXPECT_EQ(quantize(weight, {format}).projection.quantization.group_size, format == kInt4 ? 32 : 128);
  }
}

TEST_P(Quantize, RefusesWhatItCannotDo) {
  const TensorView weight = tensors.to(device(), tensors.random(DType::kBF16, {3, 4, 32}));
  EXPECT_TRUE(throws("quantize.format", [&] { quantize(weight, {kFp4}); }));
  EXPECT_TRUE(throws("quantize.group_size", [&] { quantize(weight, {kInt4, 20}); }));
  EXPECT_TRUE(throws("weight: expected shape", [&] { quantize(weight.select(0, 0)); }));
  EXPECT_TRUE(throws("is empty", [&] { quantize(weight.slice(1, 0, 0)); }));
  fill(weight.slice(0, 1, 2).select(1, 3).select(1, 7), std::nanf(""));
  EXPECT_TRUE(throws("matrix 1 cannot be quantised", [&] { quantize(weight); }));
}

MOIETY_ON_FAST_BACKENDS(Quantize);

TEST(QuantizeAtLoad, GivesWhatQuantizeGivesForTheRoutedExperts) {
  for (const std::string name : {"deepseek_v3", "gpt_oss"}) {
    LoadOptions options;
    options.backend = "cpu";
    options.max_adapters = 0;
    const Layer plain = Layer::load(model_of(name), 1, options);
    for (const WeightFormat format : {kInt4, kInt8, kFp8}) {
      options.quantize = {format, 32};
      const Layer layer = Layer::load(model_of(name), 1, options);
      EXPECT_LT(layer.bytes(), plain.bytes() * 2 / 3);
      EXPECT_FALSE(layer.weights().shared.quantized());
      for (const auto part : {&ExpertWeights::gate, &ExpertWeights::up, &ExpertWeights::down}) {
        const Projection& loaded = layer.weights().routed.*part;
        const Projection& source = plain.weights().routed.*part;
        const QuantizedProjection expected = quantize(source.weight, *options.quantize);
        EXPECT_TRUE(same_bits(loaded.weight, expected.weight));
        EXPECT_TRUE(same_bits(loaded.quantization.scales, expected.scales));
        EXPECT_TRUE(format != kInt4 || same_bits(loaded.quantization.zeros, expected.zeros));
        EXPECT_TRUE(!source.bias.defined() || same_bits(loaded.bias, source.bias));
      }
    }
    EXPECT_TRUE(throws("quantised already, as int4", [&] { Layer::load(model_of("quant_awq4_g64"), 0, options); }));
  }
}

}  // namespace
}  // namespace moiety::test
