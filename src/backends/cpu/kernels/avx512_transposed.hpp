// Staged blocks of bf16, which AVX-512 and AMX both multiply by pairs of rows (see transposed.hpp).
#pragma once

#include "backends/cpu/kernels/avx512.hpp"
#include "backends/cpu/kernels/transposed.hpp"

namespace moiety::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs its own copy

struct PairWords {
  using Format = Bf16Pairs;

  static Avx512::Floats join(Avx512::Floats first, Avx512::Floats second) {
    const auto halves = __m512i(_mm512_cvtne2ps_pbh(second, first));  // the second argument fills the low half
    const __m512i in_turn = lanes<std::uint16_t>([](int lane) { return lane / 2 + lane % 2 * 16; });
    return Avx512::Floats(_mm512_permutexvar_epi16(in_turn, halves));
  }
};

// With operands of bf16, all plain rows are bf16 too.
inline void stage_pairs(DType /*dtype*/, const std::byte* const* rows, int first_row, const Staged& block) {
  const Strips<PairWords> strips(block);
  const __m512i low = lanes<std::uint16_t>([](int lane) { return lane / 2 + lane % 2 * 32; });
  const __m512i high = lanes<std::uint16_t>([](int lane) { return 16 + lane / 2 + lane % 2 * 32; });
  const int count = block.rows - first_row;
  for (int row = 0; row < kPanelWidth; row += 2) {
    for (int strip = 0; strip < strips.count; ++strip) {
      const __mmask32 wanted = ~0U >> (kPanelWidth - least(kPanelWidth, block.columns - strip * kPanelWidth));
      const auto piece_of = [&](int index) {
        return index < count ? _mm512_maskz_loadu_epi16(wanted, rows[index] + strip * sizeof(__m512i)) : __m512i{};
      };
      const __m512i first = piece_of(row);
      const __m512i second = piece_of(row + 1);
      std::byte* place = strips.at(strip, first_row + row);
      _mm512_store_si512(place, _mm512_permutex2var_epi16(first, low, second));
      _mm512_store_si512(place + sizeof(__m512i), _mm512_permutex2var_epi16(first, high, second));
    }
  }
}

}  // namespace
}  // namespace moiety::cpu
