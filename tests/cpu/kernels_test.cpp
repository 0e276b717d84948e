// Each instruction set's kernels, against exact values. tests/properties checks the back end as a whole.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <list>
#include <numbers>
#include <numeric>
#include <utility>
#include <vector>

#include "backends/cpu/isa.hpp"
#include "backends/cpu/quantized_weights.hpp"
#include "backends/cpu/rows.hpp"
#include "core/weight_reader.hpp"
#include "support/quantized.hpp"

namespace moiety::cpu {
namespace {

// Memory that ends at a page which cannot be read.
class Fenced {
 public:
  explicit Fenced(std::size_t bytes) : page_(sysconf(_SC_PAGESIZE)), size_(round_up(bytes, page_) + page_) {
    start_ = static_cast<std::byte*>(mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    EXPECT_EQ(mprotect(start_ + size_ - page_, page_, PROT_NONE), 0);
  }
  Fenced(const Fenced&) = delete;
  Fenced& operator=(const Fenced&) = delete;
  ~Fenced() { munmap(start_, size_); }

  std::byte* last(std::size_t bytes) const { return start_ + size_ - page_ - bytes; }

 private:
  std::size_t page_;
  std::size_t size_;
  std::byte* start_;
};

class CpuKernels : public testing::TestWithParam<std::size_t> {
 protected:
  void SetUp() override {
    if (instruction_sets()[GetParam()].kernels == nullptr) GTEST_SKIP() << "this processor lacks the instructions";
  }
  static const Kernels& kernels() { return *instruction_sets()[GetParam()].kernels; }

  // One Sums for each row of `inputs`. It reads the panel both ways, whichever this processor prefers.
  std::vector<Sums> multiply(const Multiplier& multiplier, const Panel& panel, const TensorView& inputs) {
    return multiply(multiplier, multiplier.multiply, panel, WeightFormat::kPlain, inputs);
  }
  std::vector<Sums> multiply(const Multiplier& multiplier, const QuantizedPanel& panel, const TensorView& inputs) {
    return multiply(multiplier, multiplier.multiply_quantized, panel, panel.format, inputs);
  }
  template <class Kernel, class AnyPanel>
  std::vector<Sums> multiply(const Multiplier& multiplier, Kernel kernel, AnyPanel panel, WeightFormat format,
                             const TensorView& inputs) {
    const int tokens = static_cast<int>(inputs.shape[0]);
    Arena counter;
    const bool fixed_point = needs_fixed_point(multiplier, format);
    Operands(counter, multiplier, tokens, inputs.shape[1], fixed_point);
    memory_.resize(counter.used() / sizeof(Sums));
    std::memset(memory_.data(), 0xFF, counter.used());  // a workspace may hold anything
    Arena arena(memory_.data());
    const Operands operands(arena, multiplier, tokens, inputs.shape[1], fixed_point);
    std::vector<const std::byte*> pointers;
    for (int token = 0; token < tokens; ++token) {
      operands.set(token, {inputs, token});
      if (fixed_point) operands.append_fixed_point(token, inputs.shape[1]);
      pointers.push_back(operands[token]);
    }
    Inputs given{pointers.data(), tokens};
    const std::int64_t depth = round_up(inputs.shape[1], kPanelWidth);
    std::vector<Sums> interleaved(2 * memory_.size());
    if (multiplier.interleave != nullptr && tokens % 2 != 0) {  // so that tests meet both ways
      given.interleaved = reinterpret_cast<std::byte*>(interleaved.data());
      multiplier.interleave(format, given, 0, depth, depth);
    }
    std::vector<Sums> sums(tokens);
    std::vector<Sums> in_one_run(tokens);
    rows_of(panel).prefers_one_run = false;
    kernel(panel, given, sums.data());
    rows_of(panel).prefers_one_run = true;
    kernel(panel, given, in_one_run.data());
    for (int token = 0; token < tokens; ++token) {
      EXPECT_EQ(std::memcmp(sums[token].values, in_one_run[token].values, rows_of(panel).rows * sizeof(float)), 0);
    }
    return sums;
  }
  static Panel& rows_of(Panel& panel) { return panel; }
  static Panel& rows_of(QuantizedPanel& panel) { return panel.codes; }

  // Small integers make every sum exact, in any order and in any type.
  void expect_exact_product(const Multiplier& multiplier, DType dtype, int rows, int depth, int tokens) {
    for (const auto kernel : {multiplier.multiply, multiplier.expand}) {
      expect_exact_product(multiplier, kernel, dtype, rows, depth, tokens);
      if (multiplier.expand == multiplier.multiply) break;
    }
  }
  void expect_exact_product(const Multiplier& multiplier, decltype(Multiplier::multiply) kernel, DType dtype, int rows,
                            int depth, int tokens) {
    const std::size_t bytes = rows * depth * size_of(dtype);
    const Fenced memory(bytes);
    const auto weight = [](int row, int column) { return (row * 5 + column * 3) % 17 - 8; };
    for (int i = 0; i < rows * depth; ++i) {
      store_float(memory.last(bytes), dtype, i, static_cast<float>(weight(i / depth, i % depth)));
    }
    std::vector<float> inputs(tokens * depth);
    for (float& input : inputs) input = static_cast<float>(tensors.pick(-9, 9));

    const std::vector<Sums> sums =
        multiply(multiplier, kernel, Panel{memory.last(bytes), depth * size_of(dtype), depth, rows},
                 WeightFormat::kPlain, TensorView::contiguous(inputs.data(), DType::kF32, {}, {tokens, depth}));
    for (int i = 0; i < tokens * rows; ++i) {
      const int token = i / rows;
      const int row = i % rows;
      float expected = 0;
      for (int j = 0; j < depth; ++j) expected += static_cast<float>(weight(row, j)) * inputs[token * depth + j];
      ASSERT_EQ(sums[token].values[row], expected) << name_of(dtype) << ", depth " << depth << ", row " << row << " of "
                                                   << rows << ", token " << token << " of " << tokens;
    }
  }

  void expect_dequantized(const Multiplier& multiplier, const Projection& projection, const std::string& coding) {
    QuantizedWeights quantized(projection, 1);
    const QuantizedPanel panel = quantized.panel(0, 0);
    const std::int64_t depth = projection.in();
    SCOPED_TRACE(coding + ", depth " + std::to_string(depth));
    const TensorView inputs = tensors.random(DType::kBF16, {53, depth});
    const std::vector<Sums> together = multiply(multiplier, panel, inputs);
    std::vector<float> weights = test::values_of(test::dequantized(tensors, projection));
    const bool rounds = multiplier.operand_size == 2;
    for (float& weight : weights) weight = rounds ? from_bf16(to_bf16(weight)) : weight;
    // With f32 scales a weight may differ in its last place, and then round the other way.
    const double bound = rounds && panel.scale_dtype == DType::kF32 ? 1e-3 : 2e-5;
    for (const int count : {1, 2, 3, 4, 5, 6, 18}) {
      const std::vector<float> input = test::values_of(inputs.select(0, count - 1));
      const Sums sums = multiply(multiplier, panel, inputs.slice(0, 0, count)).back();
      for (int row = 0; row < projection.out(); ++row) {
        ASSERT_EQ(sums.values[row], together[count - 1].values[row]);
        ASSERT_NEAR(sums.values[row], std::inner_product(input.begin(), input.end(), &weights[row * depth], 0.0),
                    bound);
      }
    }
    quantized.detach(multiplier.reads_packed, 1);
    const QuantizedPanel owned = quantized.panel(0, 0);
    ASSERT_EQ(owned.packed, multiplier.reads_packed && depth % 128 == 0);
    for (const int count : {19, 53}) {
      const Sums sums = multiply(multiplier, owned, inputs.slice(0, 0, count)).back();
      for (int row = 0; row < projection.out(); ++row) ASSERT_EQ(sums.values[row], together[count - 1].values[row]);
    }
  }

  // A panel of 4-bit weights that are exact in bf16, and zero for each input that `is_zero` names.
  template <class IsZero>
  Projection four_bit_panel(const std::string& coding, std::int64_t depth, const IsZero& is_zero) {
    Projection projection{tensors.dirty(DType::kBF16, {1, kPanelWidth, depth})};
    test::encode_randomly(tensors, projection, test::coding_called(coding));
    Quantization& form = projection.quantization;
    const std::int64_t groups = form.scales.shape[2];
    form.scales = tensors.filled(DType::kF32, {1, kPanelWidth, groups}, 0.125F);
    form.global_scale = {};
    if (form.zeros.defined()) std::memset(form.zeros.data, 3, form.zeros.elements());
    const int zero = form.zeros.defined() ? 3 : default_zero(form.format);
    auto* codes = static_cast<std::uint8_t*>(projection.weight.data);
    for (std::int64_t i = 0; i < kPanelWidth * depth; ++i) {
      const int shift = i % 2 == 0 ? 0 : 4;
      if (is_zero(i % depth)) codes[i / 2] = (codes[i / 2] & ~(15 << shift)) | zero << shift;
    }
    return projection;
  }

  static float activate(const Activation& activation, float value) {
    Sums sums{{value}};
    kernels().activate(activation, nullptr, &sums, 1);
    return sums.values[0];
  }

  test::Tensors tensors;

 private:
  std::vector<Sums> memory_;
};

TEST_P(CpuKernels, MultiplyEveryShapeAndReadNothingPastTheWeights) {
  for (const auto& [multiplier, dtype] : {std::pair{&kernels().f32, DType::kF32},
                                          {&kernels().f16, DType::kF16},
                                          {&kernels().bf16, DType::kBF16},
                                          {&kernels().fastest_bf16, DType::kBF16}}) {
    for (int depth = 1; depth <= 70; ++depth) expect_exact_product(*multiplier, dtype, 5, depth, depth % 13 + 1);
    for (int rows = 1; rows <= kPanelWidth; ++rows) expect_exact_product(*multiplier, dtype, rows, 259, rows % 7 + 1);
    for (int tokens = 1; tokens <= 50; ++tokens) {
      expect_exact_product(*multiplier, dtype, tokens % 3 == 0 ? 16 : 32, tokens % 4 < 2 ? 16 : 100, tokens);
    }
    for (const int tokens : {65, 83, 101, 121, 145, kMostTokens - 1}) {
      expect_exact_product(*multiplier, dtype, tokens == 83 ? 7 : 32, tokens == 101 ? 500 : 96, tokens);
    }
    for (const int rank : {8, 24, 32, 64}) expect_exact_product(*multiplier, dtype, 24, rank, 3);
    for (const int depth : {1024, 1025, 2048, 2049, 4099}) {
      for (const int tokens : {1, 13}) expect_exact_product(*multiplier, dtype, 9, depth, tokens);
    }
  }
}

TEST_P(CpuKernels, GiveATokenTheSameBitsInEveryTile) {
  for (const std::int64_t depth : {96, 1000, 2080}) {
    const TensorView weights = tensors.random(DType::kBF16, {kPanelWidth, depth});
    const Panel panel{static_cast<const std::byte*>(weights.data), 2 * depth, depth, kPanelWidth};
    const TensorView inputs = tensors.random(DType::kF32, {67, depth});
    const std::vector<Sums> together = multiply(kernels().fastest_bf16, panel, inputs);
    for (int count = 1; count < 67; count += count < 14 ? 1 : 13) {
      const std::vector<Sums> fewer = multiply(kernels().fastest_bf16, panel, inputs.slice(0, 0, count));
      for (int i = 0; i < count * kPanelWidth; ++i) {
        ASSERT_EQ(fewer[i / kPanelWidth].values[i % kPanelWidth], together[i / kPanelWidth].values[i % kPanelWidth]);
      }
    }
  }
}

TEST_P(CpuKernels, WidenEvery16BitWeightExactly) {
  const TensorView one = tensors.filled(DType::kF32, {1, 1}, 1);
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    for (int first = 0; first < 1 << 16; first += kPanelWidth) {
      std::uint16_t bits[kPanelWidth];
      for (int i = 0; i < kPanelWidth; ++i) bits[i] = static_cast<std::uint16_t>(first + i);
      const Panel panel{reinterpret_cast<const std::byte*>(bits), 2, 1, kPanelWidth};
      const Sums sums = multiply(exact_multiplier(kernels(), dtype), panel, one).front();
      for (int i = 0; i < kPanelWidth; ++i) {
        const float expected = load_float(bits, dtype, i);
        ASSERT_TRUE(std::isnan(expected) ? std::isnan(sums.values[i]) : sums.values[i] == expected)
            << name_of(dtype) << " " << bits[i] << " gave " << sums.values[i];
      }
    }
  }
}

TEST_P(CpuKernels, DequantizeAlikeForAnyTokensAndReadNothingPastTheTensors) {
  for (const test::Coding& coding : test::all_codings()) {
    if (coding.act_order) continue;
    for (const auto& [rows, depth] :
         {std::pair{1, 1}, {3, 37}, {32, 128}, {32, 384}, {32, 400}, {21, 1171}, {2, 6200}}) {
      Projection projection{tensors.dirty(DType::kBF16, {1, rows, depth})};
      test::encode_randomly(tensors, projection, coding);
      std::list<Fenced> fences;
      for (TensorView* view : {&projection.weight, &projection.quantization.scales, &projection.quantization.zeros}) {
        if (!view->defined()) continue;
        const std::size_t bytes = view->elements() * size_of(view->dtype);
        view->data = std::memcpy(fences.emplace_back(bytes).last(bytes), view->data, bytes);
      }
      expect_dequantized(kernels().f32, projection, coding.name);
      if (!needs_f32_operands(projection)) expect_dequantized(kernels().fastest_bf16, projection, coding.name);
    }
  }
}

// With AVX-512, a few tokens take rows of whole cache lines by a path for each size of group.
TEST_P(CpuKernels, DequantizeWholeLinesOfInt4AlikeInGroupsOfAnySize) {
  for (const std::int64_t group_size : {32, 64, 96, 256, 384}) {
    for (const bool zeros : {false, true}) {
      Projection projection{tensors.dirty(DType::kBF16, {1, kPanelWidth, 4224})};
      test::encode_randomly(tensors, projection,
                            {.format = WeightFormat::kInt4, .group_size = group_size, .zeros = zeros});
      expect_dequantized(kernels().fastest_bf16, projection, "groups of " + std::to_string(group_size));
    }
  }
}

constexpr const char* kFourBitCodings[] = {"int4", "int4_zeros", "mxfp4", "nvfp4"};

// The outliers meet weights of zero, so they cannot hide what they cost their neighbours.
TEST_P(CpuKernels, OutliersCostOtherInputsNoBits) {
  constexpr std::int64_t kDepth = 2200;
  const Multiplier& multiplier = kernels().fastest_bf16;
  // Against the norm of the terms. Rounding the inputs to bf16 costs about 0.0017, but that varies widely: with zero
  // points the rows' errors go together.
  const double bound = multiplier.operand_size == 2 ? 6e-3 : 1e-3;
  for (const char* coding : kFourBitCodings) {
    for (const auto& [period, run] : {std::pair{2199, 1}, {301, 13}, {16, 1}, {3, 1}}) {
      const auto is_outlier = [period = period, run = run](std::int64_t input) { return input % period < run; };
      const Projection projection = four_bit_panel(coding, kDepth, is_outlier);
      const std::vector<float> weights = test::values_of(test::dequantized(tensors, projection));
      const QuantizedWeights quantized(projection, 1);
      for (const auto& [usual, outlier] :
           {std::pair{1.F, 1.F}, {1.F, 30.F}, {1.F, 1e3F}, {1.F, 1e5F}, {1e-10F, 1e30F}, {1e-34F, 1e-34F}}) {
        const TensorView inputs = tensors.random(DType::kF32, {1, kDepth});
        auto* values = static_cast<float*>(inputs.data);
        for (std::int64_t i = 0; i < kDepth; ++i) values[i] *= is_outlier(i) ? outlier : usual;
        const Sums sums = multiply(multiplier, quantized.panel(0, 0), inputs)[0];
        double errors = 0;
        double terms = 0;
        for (int row = 0; row < kPanelWidth; ++row) {
          double error = sums.values[row];
          for (std::int64_t i = 0; i < kDepth; ++i) {
            const double term = double{values[i]} * weights[row * kDepth + i];
            error -= term;
            terms += term * term;
          }
          errors += error * error;
        }
        EXPECT_LT(std::sqrt(errors / terms), bound) << coding << ": " << outlier << " every " << period;
      }
    }
  }
}

TEST_P(CpuKernels, NaNAndInfinityReachTheirOwnTokenAlone) {
  constexpr std::int64_t kDepth = 2200;
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const char* coding : kFourBitCodings) {
    const Projection projection = four_bit_panel(coding, kDepth, [](std::int64_t) { return false; });
    const std::vector<float> weights = test::values_of(test::dequantized(tensors, projection));
    const QuantizedWeights quantized(projection, 1);
    const TensorView inputs = tensors.random(DType::kF32, {3, kDepth});
    const std::vector<Sums> clean = multiply(kernels().fastest_bf16, quantized.panel(0, 0), inputs);
    for (const auto& [input, value] : {std::pair{0, std::nanf("")}, {77, kInfinity}, {2199, -kInfinity}}) {
      float& place = static_cast<float*>(inputs.data)[kDepth + input];
      const float before = std::exchange(place, value);
      const std::vector<Sums> sums = multiply(kernels().fastest_bf16, quantized.panel(0, 0), inputs);
      place = before;
      for (int row = 0; row < kPanelWidth; ++row) {
        const float expected = value * weights[row * kDepth + input];
        ASSERT_TRUE(std::isnan(expected) ? std::isnan(sums[1].values[row]) : sums[1].values[row] == expected) << coding;
        for (const int token : {0, 2}) ASSERT_EQ(sums[token].values[row], clean[token].values[row]) << coding;
      }
    }
  }
}

TEST_P(CpuKernels, WidenEvery8BitFloatExactly) {
  const TensorView one = tensors.filled(DType::kF32, {1, 1}, 1);
  for (int bits = 0; bits < 256; ++bits) {
    const auto byte = [&](int value, DType dtype) {
      TensorView view = tensors.ids({1, 1, 1}, {value}, DType::kU8);
      view.dtype = dtype;
      return view;
    };
    const TensorView unit = byte(0x38, DType::kF8E4M3);
    for (const auto& [code, scale] : {std::pair{byte(bits, DType::kF8E4M3), unit},
                                      {unit, byte(bits, DType::kF8E4M3)},
                                      {unit, byte(bits, DType::kF8E8M0)}}) {
      const Projection projection{code, {}, {WeightFormat::kFp8, DType::kBF16, 1, 1, 1, scale}};
      const float expected = WeightReader(projection).value(0, 0, 0);
      if (expected > 0x1p119F) continue;  // the kernels fold 2^8 into the scale
      const float actual = multiply(kernels().f32, QuantizedWeights(projection, 1).panel(0, 0), one)[0].values[0];
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(actual) : actual == expected) << bits << ": " << actual;
    }
  }
}

TEST_P(CpuKernels, ActivateAsExactlyAsF32Allows) {
  using enum ActivationKind;
  std::vector<float> values{0, 1e-30F, 87, 88.5F, 89, 104, 1e4F, 1e15F};
  for (float value = 1e-3F; value < 40; value *= 1.01F) values.push_back(value);
  for (const float size : values) {
    for (const double v : {size, -size}) {
      const auto expect_near = [&](const Activation& activation, double expected) {
        ASSERT_NEAR(activate(activation, static_cast<float>(v)), expected, 4e-7 * std::max(size * 1., expected))
            << "kind " << static_cast<int>(activation.kind) << " at " << v;
      };
      expect_near({kSilu}, v / (1 + std::exp(-v)));
      expect_near({kSilu, 1.702F}, v / (1 + std::exp(-1.702F * v)));
      expect_near({kGelu}, v * std::erfc(-v / std::numbers::sqrt2) / 2);
      expect_near({kGeluTanh}, v * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v))) / 2);
      expect_near({kRelu2}, v > 0 ? v * v : 0);
    }
  }
}

TEST_P(CpuKernels, ActivateExtremesAndKeepNaN) {
  using enum ActivationKind;
  constexpr float kGreatest = std::numeric_limits<float>::max();
  for (const ActivationKind kind : {kSilu, kGelu, kGeluTanh, kRelu2}) {
    EXPECT_EQ(activate({kind}, -kGreatest), 0);
    EXPECT_GE(activate({kind}, kGreatest), kGreatest);
    EXPECT_TRUE(std::isnan(activate({.kind = kind, .limit = 7}, std::nanf(""))));
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuKernels, testing::Range(std::size_t{0}, instruction_sets().size()),
                         [](const auto& info) { return instruction_sets()[info.param].name; });

}  // namespace
}  // namespace moiety::cpu
