// AVX2 with FMA and F16C: its vectors, and how it widens weights.
#pragma once

#include <immintrin.h>

#include "backends/cpu/kernels/dequantize.hpp"

namespace moiety::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs its own copy

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Ints = std::uint32_t __attribute__((vector_size(32)));
  static constexpr int kTileTokens = 3;

  // A tile needs all 16 registers. Given intrinsics, compilers move sums between them and spill some.
  static Floats fma(Floats a, Floats b, Floats c) {
    asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
  }

  static Quad totals(Floats a, Floats b, Floats c, Floats d) {
    const __m256 ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    const __m256 cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    const __m256 halves = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
  }

  // Masks select whole words only, so an odd 16-bit value is put in by hand.
  static void copy_padded(void* to, const std::byte* from, int bytes) {
    const __m256i ends = _mm256_setr_epi32(2, 6, 10, 14, 18, 22, 26, 30);
    const __m256i size = _mm256_set1_epi32(bytes);
    const __m256i words = _mm256_maskload_epi32(reinterpret_cast<const int*>(from), _mm256_cmpgt_epi32(size, ends));
    const __m256i last = _mm256_set1_epi32(load_vector<std::uint16_t>(from + bytes - 2));
    _mm256_storeu_si256(static_cast<__m256i*>(to), words | (last & _mm256_cmpeq_epi32(size, ends)));
  }
};

using Floats = Avx2::Floats;

// Sums across the vector of each row. Rows come in fours.
inline void add_totals(const Floats* by_row, int rows, Sums& sums) {
  for (int row = 0; row < rows; row += 4) {
    const Quad totals = load_vector<Quad>(sums.values + row) +
                        Avx2::totals(by_row[row], by_row[row + 1], by_row[row + 2], by_row[row + 3]);
    __builtin_memcpy(sums.values + row, &totals, sizeof(totals));
  }
}

struct Bf16Weights : Widened<Avx2, 2> {
  alignas(32) static constexpr std::int16_t kToHighHalves[] = {-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,
                                                               -1, 0x0908, -1, 0x0B0A, -1, 0x0D0C, -1, 0x0F0E};

  // The broadcast is part of the load, so widening takes one operation, and not on a port that multiplies.
  static Register load(const std::byte* weights) {
    const __m256i twice = _mm256_broadcastsi128_si256(load_vector<__m128i>(weights));
    Register widened;  // the pattern stays in memory, as no register is free
    asm("vpshufb %2, %1, %0" : "=x"(widened) : "x"(twice), "m"(kToHighHalves));
    return widened;
  }
};

struct F16Weights : Widened<Avx2, 2> {
  static Register load(const std::byte* weights) { return _mm256_cvtph_ps(load_vector<__m128i>(weights)); }
};

struct Unpack {
  using Isa = Avx2;
  using F16 = F16Weights;
  using Bf16 = Bf16Weights;
  using Codes = std::int32_t __attribute__((vector_size(32)));
  using Halves = std::int16_t __attribute__((vector_size(16)));

  static Codes bytes(const std::byte* from) { return Codes(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }
  static Halves signed_bytes(const std::byte* from) { return Halves(_mm_cvtepi8_epi16(_mm_loadu_si64(from))); }
  static Codes nibbles(const std::byte* from) { return spread(from) & 15; }
  static Isa::Floats e2m1(const std::byte* from) {
    // The table looks at three bits. It undoes what the shift that brings the sign puts beside it.
    const Isa::Floats magnitudes{0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    const auto table = __m256(Isa::Ints(magnitudes) ^ Isa::Ints{0, 1, 2, 3, 4, 5, 6, 7} << 28);
    const Codes codes = spread(from);
    return Isa::Floats(Isa::Ints(_mm256_permutevar8x32_ps(table, __m256i(codes))) ^ Isa::Ints(codes) << 28);
  }

 private:
  // Each lane's code in its low four bits, below later ones.
  static Codes spread(const std::byte* from) {
    return Codes(_mm256_set1_epi32(load_vector<std::int32_t>(from))) >> Codes{0, 4, 8, 12, 16, 20, 24, 28};
  }
};

}  // namespace
}  // namespace moiety::cpu
