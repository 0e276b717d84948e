// AMX takes tokens in bundles, interleaved by pairs of inputs, and gives each token a column of sums.
#pragma once

#include "backends/cpu/kernels/avx512.hpp"

namespace moiety::cpu {
namespace {  // NOLINT(google-build-namespaces): see kernels.hpp

constexpr int kStep = Bf16Pairs::kStep;
constexpr int kHalf = 16;  // of a panel's rows: those of one register

// Of the next bundle, with its padding.
inline int bundle_width(int tokens) {
  return tokens > kBundleTokens / 2 ? kBundleTokens : tokens > 4 ? 8 : tokens > 2 ? 4 : tokens;
}

template <class Use>
void with_width(int width, const Use& use) {
  if (width == 1) return use.template operator()<1>();
  if (width == 2) return use.template operator()<2>();
  if (width == 4) return use.template operator()<4>();
  if (width == 8) return use.template operator()<8>();
  use.template operator()<kBundleTokens>();
}

// Writes [(end - begin) / 2][bundle_width(tokens)][2] values.
inline void interleave_bundle(WeightFormat format, const std::byte* const* operands, int tokens, std::int64_t begin,
                              std::int64_t end, std::byte* to) {
  const bool four_bit = format == WeightFormat::kInt4 || format == WeightFormat::kFp4;
  const __m512i order = lanes<std::uint16_t>([](int lane) { return input_at(Order::kEveryFourth, lane); });
  with_width(bundle_width(tokens), [&]<int kWidth> {
    const std::byte* rows[kWidth];
    for (int token = 0; token < kWidth; ++token) rows[token] = operands[least(token, tokens - 1)];
    auto* out = reinterpret_cast<__m512i*>(to);
    for (std::int64_t offset = 2 * begin, last = 2 * end; offset < last; offset += sizeof(__m512i)) {
      __m512i values[kWidth];
#pragma GCC unroll 16
      for (int token = 0; token < kWidth; ++token) {
        values[token] = load_vector<__m512i>(rows[token] + offset);
        if (four_bit) values[token] = _mm512_permutexvar_epi16(order, values[token]);
      }
      zip(values);
#pragma GCC unroll 16
      for (const __m512i& vector : values) *out++ = vector;
    }
  });
}

inline void interleave(WeightFormat format, const Inputs& inputs, std::int64_t begin, std::int64_t end,
                       std::int64_t depth) {
  for (int first = 0; first < inputs.tokens; first += kBundleTokens) {
    const int tokens = least(kBundleTokens, inputs.tokens - first);
    interleave_bundle(format, inputs.operands + first, tokens, begin, end,
                      inputs.interleaved + 2 * (first * depth + begin * bundle_width(tokens)));
  }
}

// Adds half a panel of a bundle's sums, as a tile register stores them, to its tokens'. A row has `width` sums.
[[gnu::noinline]] inline void add_transposed(const __m512i* stored, int tokens, int column, Sums* sums, int width) {
  with_width(width, [&]<int kWidth> {
    __m512i values[kWidth];
#pragma GCC unroll 16
    for (int i = 0; i < kWidth; ++i) values[i] = stored[i];
    unzip(values);
#pragma GCC unroll 16
    for (int token = 0; token < kWidth; ++token) {
      if (token < tokens) add_to(sums[token].values + column, __m512(values[token]));
    }
  });
}

}  // namespace
}  // namespace moiety::cpu
