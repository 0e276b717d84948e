// AVX-512 F, BW, DQ and VL, with BF16.
#if defined(__GNUC__) && !defined(__clang__)
// GCC 12 warns of its own intrinsics' undefined vectors.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include "backends/cpu/kernels/activate.hpp"
#include "backends/cpu/kernels/dequantize.hpp"

namespace moiety::cpu {
namespace {

struct Avx512 {
  using Floats = float __attribute__((vector_size(64)));
  using Ints = std::uint32_t __attribute__((vector_size(64)));
  static constexpr int kTileTokens = 6;

  static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  static Quad totals(Floats a, Floats b, Floats c, Floats d) {
    const __m512 ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    const __m512 cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    const __m512 quarters = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xEE);
    const __m256 halves = _mm512_castps512_ps256(quarters) + _mm512_extractf32x8_ps(quarters, 1);
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
  }

  static void copy_padded(void* to, const std::byte* from, int bytes) {
    _mm512_storeu_si512(to, _mm512_maskz_loadu_epi8((std::uint64_t{1} << bytes) - 1, from));
  }
};

struct Bf16Weights : Widened<Avx512, 2> {
  static Register load(const std::byte* weights) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_vector<__m256i>(weights)), 16));
  }
};

struct F16Weights : Widened<Avx512, 2> {
  static Register load(const std::byte* weights) { return _mm512_cvtph_ps(load_vector<__m256i>(weights)); }
};

// Both sides stay bf16, and one instruction adds two products to each lane.
struct Bf16Pairs {
  using Isa = Avx512;
  using Register = __m512bh;
  static constexpr int kStep = 32;
  static constexpr int kStepBytes = 64;
  static constexpr int kOperandSize = 2;

  static void pack(const Sums& values, std::byte* operand) {
    static_assert(kPanelWidth == kStep);
    // The second argument fills the low half.
    const Register pairs = _mm512_cvtne2ps_pbh(_mm512_loadu_ps(values.values + 16), _mm512_loadu_ps(values.values));
    __builtin_memcpy(operand, &pairs, sizeof(pairs));
  }
  static Register load(const std::byte* weights) { return load_vector<Register>(weights); }
  static Isa::Floats accumulate(Register weights, Register operand, Isa::Floats sums) {
    return _mm512_dpbf16_ps(sums, weights, operand);
  }
};

struct Unpack {
  using Isa = Avx512;
  using F16 = F16Weights;
  using Bf16 = Bf16Weights;
  using Codes = std::int32_t __attribute__((vector_size(64)));
  using Halves = std::int16_t __attribute__((vector_size(32)));

  static Codes bytes(const std::byte* from) { return Codes(_mm512_cvtepu8_epi32(load_vector<__m128i>(from))); }
  static Halves signed_bytes(const std::byte* from) { return Halves(_mm256_cvtepi8_epi16(load_vector<__m128i>(from))); }
  static Codes nibbles(const std::byte* from) { return spread(from) & 15; }
  static Isa::Floats e2m1(const std::byte* from) {
    const Isa::Floats values{0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
    return _mm512_permutexvar_ps(__m512i(spread(from)), values);
  }

 private:
  // Each lane's code in its low four bits, below others.
  static Codes spread(const std::byte* from) {
    const __m512i bytes = _mm512_cvtepu8_epi64(_mm_loadu_si64(from));
    return Codes(bytes | _mm512_slli_epi64(bytes, 28));
  }
};

}  // namespace

constinit const Kernels kAvx512Kernels{kMultiplier<F32Weights<Avx512>>, kMultiplier<F16Weights>,
                                       kMultiplier<Bf16Weights>,        kMultiplier<Bf16Pairs>,
                                       multiply_quantized<Unpack>,      Activator<Avx512>::activate};

}  // namespace moiety::cpu
