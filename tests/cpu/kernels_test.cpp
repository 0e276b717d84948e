// Each instruction set's kernels, against exact values. tests/properties checks the back end as a whole.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <limits>
#include <numbers>
#include <vector>

#include "backends/cpu/isa.hpp"
#include "backends/cpu/rows.hpp"
#include "support/tensors.hpp"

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

  // One Sums for each row of `inputs`.
  std::vector<Sums> multiply(const Multiplier& multiplier, const Panel& panel, const TensorView& inputs) {
    const int tokens = static_cast<int>(inputs.shape[0]);
    Arena counter;
    Operands(counter, multiplier, tokens, panel.depth);
    memory_.resize(counter.used() / sizeof(Sums));
    Arena arena(memory_.data());
    const Operands operands(arena, multiplier, tokens, panel.depth);
    std::vector<const std::byte*> pointers;
    for (int token = 0; token < tokens; ++token) {
      operands.set(token, {inputs, token});
      pointers.push_back(operands[token]);
    }
    std::vector<Sums> sums(tokens);
    multiplier.multiply(panel, pointers.data(), tokens, sums.data());
    return sums;
  }

  // Small integers make every sum exact, in any order and in any type.
  void expect_exact_product(const Multiplier& multiplier, DType dtype, int rows, int depth, int tokens) {
    const std::size_t bytes = rows * depth * size_of(dtype);
    const Fenced memory(bytes);
    const auto weight = [](int row, int column) { return (row * 5 + column * 3) % 17 - 8; };
    for (int i = 0; i < rows * depth; ++i) {
      store_float(memory.last(bytes), dtype, i, static_cast<float>(weight(i / depth, i % depth)));
    }
    std::vector<float> inputs(tokens * depth);
    for (float& input : inputs) input = static_cast<float>(tensors.pick(-9, 9));

    const std::vector<Sums> sums = multiply(multiplier, {memory.last(bytes), depth * size_of(dtype), depth, rows},
                                            TensorView::contiguous(inputs.data(), DType::kF32, {}, {tokens, depth}));
    for (int i = 0; i < tokens * rows; ++i) {
      const int token = i / rows;
      const int row = i % rows;
      float expected = 0;
      for (int j = 0; j < depth; ++j) expected += static_cast<float>(weight(row, j)) * inputs[token * depth + j];
      ASSERT_EQ(sums[token].values[row], expected) << name_of(dtype) << ", depth " << depth << ", row " << row << " of "
                                                   << rows << ", token " << token << " of " << tokens;
    }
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
    for (const int depth : {1024, 1025, 2048, 2049, 4099}) {
      for (const int tokens : {1, 13}) expect_exact_product(*multiplier, dtype, 9, depth, tokens);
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
