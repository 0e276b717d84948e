// Products with bf16 weights for which the tiles of multiply.hpp suit AVX2 badly: many tokens, and short rows.
#pragma once

#include "backends/cpu/kernels/avx2.hpp"

namespace moiety::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs its own copy

constexpr int kWideTokens = 6;
constexpr int kLineWeights = kCacheLine / 2;

// One of the passes over the block of a whole panel that starts at input `begin`.
struct WidePass {
  static constexpr std::int64_t kBlockDepth = kBlockBytes / Bf16Weights::kOperandSize;

  template <int kTokens = kWideTokens>
  [[gnu::noinline]] void multiply(const std::byte* const* operands, int tokens, Sums* sums) const {
    if constexpr (kTokens > kWideTokens / 2) {
      if (tokens < kTokens) return multiply<kTokens - 1>(operands, tokens, sums);
    }
    const std::int64_t depth = least(kBlockDepth, panel.depth - begin);
    const std::int64_t half = kPanelWidth / 2 * panel.row_bytes;  // between a tile's rows
    // The passes share the prefetch of the next block, which after the last is in the next panel.
    const std::int64_t next = begin + depth < panel.depth ? 2 * depth : kPanelWidth * panel.row_bytes - 2 * begin;
    const std::int64_t first_ahead = next + 2 * depth * index / count;
    const int share = (kCacheLine + count - 1) / count;
    const auto pattern = load_vector<__m256i>(Bf16Weights::kToHighHalves);
    const auto widen = [&](const std::byte* from) {
      return Floats(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_vector<__m128i>(from)), pattern));
    };
    const std::byte* values[kTokens];
    for (int token = 0; token < kTokens; ++token) values[token] = operands[token] + begin * sizeof(float);

    Floats by_row[kTokens][kPanelWidth];
    for (int row = 0; row < kPanelWidth / 2; ++row) {
      const std::byte* weights = panel.data + row * panel.row_bytes + 2 * begin;
      Floats lanes[kTokens][2] = {};
      for (std::int64_t line = 0, ahead = first_ahead; line < depth; line += kLineWeights, ahead += share) {
        prefetch(weights, ahead);
        prefetch(weights, ahead + half);
#pragma GCC unroll 4
        for (int step = 0; step < kLineWeights; step += Bf16Weights::kStep) {
          const Floats upper = widen(weights + 2 * (line + step));
          const Floats lower = widen(weights + 2 * (line + step) + half);
#pragma GCC unroll 6
          for (int token = 0; token < kTokens; ++token) {
            const auto operand = load_vector<Floats>(values[token] + (line + step) * sizeof(float));
            lanes[token][0] = Avx2::fma(upper, operand, lanes[token][0]);
            lanes[token][1] = Avx2::fma(lower, operand, lanes[token][1]);
          }
        }
      }
#pragma GCC unroll 6
      for (int token = 0; token < kTokens; ++token) {
        by_row[token][row] = lanes[token][0];
        by_row[token][row + kPanelWidth / 2] = lanes[token][1];
      }
    }
    for (int token = 0; token < kTokens; ++token) add_totals(by_row[token], kPanelWidth, sums[token]);
  }

  const Panel& panel;
  std::int64_t begin;
  int index;
  int count;
};

// A tile of four rows by three tokens needs nearly every load that the core can issue, since it has no register for the
// pattern that widens weights. One of two rows by six has, and widens half as many. Each sum keeps its order, and bits.
inline void multiply_bf16(const Panel& panel, const Inputs& inputs, Sums* sums) {
  constexpr int kLeastTokens = 5;  // fewer wait for memory, which is faster for four rows at a time
  if (inputs.tokens < kLeastTokens || panel.rows < kPanelWidth || panel.depth % kLineWeights != 0) {
    return multiply<Bf16Weights>(panel, inputs, sums);
  }
  const int passes = (inputs.tokens + kWideTokens - 1) / kWideTokens;
  for (std::int64_t begin = 0; begin < panel.depth; begin += WidePass::kBlockDepth) {
    for (int pass = 0, first = 0; pass < passes; ++pass) {
      const int count = (inputs.tokens - first) / (passes - pass);
      WidePass{panel, begin, pass, passes}.multiply(inputs.operands + first, count, sums + first);
      first += count;
    }
  }
}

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
inline void expand_bf16(const Panel& panel, const Inputs& inputs, Sums* sums) {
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

}  // namespace
}  // namespace moiety::cpu
