#include "backends/cpu/kernels/avx2.hpp"

#include "backends/cpu/kernels/activate.hpp"
#include "backends/cpu/kernels/avx2_fixed_point.hpp"

namespace moiety::cpu {
namespace {

// The sums across eight vectors, each in the same order.
[[gnu::always_inline]] inline Floats totals_of(const Floats (&rows)[8]) {
  Floats quads[2];
#pragma GCC unroll 2
  for (int i = 0; i < 2; ++i) {
    const Floats* four = rows + 4 * i;
    const Floats ab = _mm256_shuffle_ps(four[0], four[1], 0x44) + _mm256_shuffle_ps(four[0], four[1], 0xEE);
    const Floats cd = _mm256_shuffle_ps(four[2], four[3], 0x44) + _mm256_shuffle_ps(four[2], four[3], 0xEE);
    quads[i] = _mm256_shuffle_ps(ab, cd, 0x88) + _mm256_shuffle_ps(ab, cd, 0xDD);
  }
  return _mm256_blend_ps(quads[0], quads[1], 0xF0) + _mm256_permute2f128_ps(quads[0], quads[1], 0x21);
}

// Rows as short as a rank would spend their time in setting up tiles. Here one load takes 16 weights of a row, whose
// even ones are widened by a shift and odd ones by a mask.
void expand_bf16(const Panel& panel, const Inputs& inputs, Sums* sums) {
  constexpr int kRows = 8;
  constexpr int kStep = 16;
  if (panel.depth % (kStep / 2) != 0 || panel.rows % kRows != 0) return multiply<Bf16Weights>(panel, inputs, sums);
  const std::int64_t prefetch_pitch = panel.row_bytes > 2 * panel.depth + kCacheLine ? panel.row_bytes : kCacheLine;
  for (int first = 0; first < panel.rows; first += kRows) {
    const std::byte* weights = panel.data + first * panel.row_bytes;
    for (std::int64_t offset = 0; offset < kRows * panel.row_bytes; offset += prefetch_pitch) {
      prefetching_next(panel, weights + offset);
    }
    for (int token = 0; token < inputs.tokens; ++token) {
      const auto* values = reinterpret_cast<const float*>(inputs.operands[token]);
      Floats rows[kRows] = {};
      std::int64_t input = 0;
      for (; input + kStep <= panel.depth; input += kStep) {
        const Floats low = _mm256_loadu2_m128(values + input + 8, values + input);
        const Floats high = _mm256_loadu2_m128(values + input + 12, values + input + 4);
        const Floats even = _mm256_shuffle_ps(low, high, 0x88);
        const Floats odd = _mm256_shuffle_ps(low, high, 0xDD);
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) {
          const auto pairs = load_vector<Avx2::Ints>(weights + row * panel.row_bytes + 2 * input);
          rows[row] = Avx2::fma(Floats(pairs << 16), even, rows[row]);
          rows[row] = Avx2::fma(Floats(pairs & 0xFFFF0000), odd, rows[row]);
        }
      }
      if (input < panel.depth) {
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) {
          rows[row] = Avx2::fma(Bf16Weights::load(weights + row * panel.row_bytes + 2 * input),
                                load_vector<Floats>(values + input), rows[row]);
        }
      }
      float* to = sums[token].values + first;
      _mm256_store_ps(to, _mm256_load_ps(to) + totals_of(rows));
    }
  }
}

void multiply_rounded(const QuantizedPanel& panel, const Inputs& inputs, Sums* sums) {
  const auto multiply = panel.format == WeightFormat::kInt4  ? multiply_fixed<FixedInt4>
                        : panel.format == WeightFormat::kFp4 ? multiply_fixed<FixedFp4>
                                                             : multiply_quantized<Unpack>;
  multiply(panel, inputs, sums);
}

}  // namespace

constinit const Kernels kAvx2Kernels{.f32 = kMultiplier<F32Weights<Avx2>, Unpack>,
                                     .f16 = kMultiplier<F16Weights, Unpack>,
                                     .bf16 = kMultiplier<Bf16Weights, Unpack>,
                                     .fastest_bf16 = {.operand_size = Bf16Weights::kOperandSize,
                                                      .pack = Bf16Weights::pack,
                                                      .multiply = multiply<Bf16Weights>,
                                                      .expand = expand_bf16,
                                                      .multiply_quantized = multiply_rounded,
                                                      .fixed_point_bytes = FixedOperand::bytes,
                                                      .append_fixed_point = append_fixed_point},
                                     .activate = Activator<Avx2>::activate};

}  // namespace moiety::cpu
