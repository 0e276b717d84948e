// Staged blocks of bf16, which AVX-512 and AMX both multiply by pairs of rows (see transposed.hpp).
#pragma once

#include "backends/cpu/kernels/avx512.hpp"
#include "backends/cpu/kernels/transposed.hpp"

namespace moiety::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs its own copy

using PairStrips = Strips<Bf16Pairs>;

// Writes a strip's words for two rows.
[[gnu::always_inline]] inline void put_pairs(std::byte* place, __m512i first, __m512i second) {
  const __m512i low = lanes<std::uint16_t>([](int lane) { return lane / 2 + lane % 2 * 32; });
  const __m512i high = lanes<std::uint16_t>([](int lane) { return 16 + lane / 2 + lane % 2 * 32; });
  _mm512_store_si512(place, _mm512_permutex2var_epi16(first, low, second));
  _mm512_store_si512(place + sizeof(__m512i), _mm512_permutex2var_epi16(first, high, second));
}

inline __mmask32 columns_of(int strip, const Staged& block) {
  return ~0U >> (kPanelWidth - least(kPanelWidth, block.columns - strip * kPanelWidth));
}

// With operands of bf16, all plain rows are bf16 too.
inline void stage_pairs(DType /*dtype*/, const std::byte* const* rows, int first_row, const Staged& block) {
  const PairStrips strips(block);
  const int count = block.rows - first_row;
  for (int row = 0; row < kPanelWidth; row += 2) {
    for (int strip = 0; strip < strips.count; ++strip) {
      const __mmask32 wanted = columns_of(strip, block);
      const auto piece_of = [&](int index) {
        return index < count ? _mm512_maskz_loadu_epi16(wanted, rows[index] + strip * sizeof(__m512i)) : __m512i{};
      };
      put_pairs(strips.at(strip, first_row + row), piece_of(row), piece_of(row + 1));
    }
  }
}

// `Code` gives bf16, and a step is a strip.
template <class Code>
void stage_coded_pairs(const QuantizedPanel& panel, std::int64_t first_column, int first_row, const Staged& block) {
  const PairStrips strips(block);
  const BlockCodes<Code> codes(panel, first_column, block.columns);
  const int count = panel.codes.rows;
  for (int strip = 0; strip < strips.count; ++strip) {
    const bool whole = strip < codes.whole_steps;
    std::byte* place = strips.at(strip, first_row);
    int row = 0;
    for (; whole && row + 1 < count; row += 2, place += PairStrips::kRowBytes) {
      put_pairs(place, __m512i(codes.load(row, strip)), __m512i(codes.load(row + 1, strip)));
    }
    const auto piece_of = [&](int index) {
      if (index >= count) return __m512i{};
      return _mm512_maskz_mov_epi16(columns_of(strip, block),
                                    __m512i(whole ? codes.load(index, strip) : codes.load_tail(index)));
    };
    for (; row < kPanelWidth; row += 2, place += PairStrips::kRowBytes)
      put_pairs(place, piece_of(row), piece_of(row + 1));
  }
}

inline void stage_quantized_pairs(const QuantizedPanel& panel, std::int64_t first_column, int first_row,
                                  const Staged& block) {
  with_rounded_code<Order::kNatural>(
      panel, [&]<class Code>(Code) { stage_coded_pairs<Code>(panel, first_column, first_row, block); });
}

}  // namespace
}  // namespace moiety::cpu
