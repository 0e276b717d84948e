// AVX-512 F, BW, DQ, VL and VBMI, with BF16: what its own kernels share with those of AMX.
#pragma once

#if defined(__GNUC__) && !defined(__clang__)
// GCC 12 warns of its own intrinsics' undefined vectors.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include "backends/cpu/kernels/dequantize.hpp"

namespace moiety::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs its own copy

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
};

// Four-bit codes are looked up among the sixteen weights that their group can have.
template <WeightFormat kFormat>
struct TableCode : CodeBase<Unpack, 4> {
  using Group = Floats;

  [[gnu::always_inline]] static Group group(const float* scale, const float* offset) {
    if constexpr (kFormat == WeightFormat::kFp4) {
      return Floats{0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.F, -0.5F, -1, -1.5F, -2, -3, -4, -6} * *scale;
    }
    const Floats codes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return Avx512::fma(codes, *scale - Floats{}, *offset - Floats{});
  }
  [[gnu::always_inline]] static Floats load(const std::byte* from, Group table) {
    const __m512i bits = _mm512_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28, 32, 36, 40, 44, 48, 52, 56, 60);
    const __m512i codes = _mm512_multishift_epi64_epi8(bits, _mm512_set1_epi64(load_vector<std::int64_t>(from)));
    return _mm512_permutexvar_ps(codes, table);
  }
};

// The vector whose lane i holds value(i).
template <class Lane, class Value>
[[gnu::always_inline]] inline __m512i lanes(Value /*value*/) {
  struct Lanes {
    Lane each[64 / sizeof(Lane)];
  };
  static constexpr Lanes kLanes = [] {
    Lanes result{};
    for (int i = 0; Lane & lane : result.each) lane = static_cast<Lane>(Value()(i++));
    return result;
  }();
  return load_vector<__m512i>(&kLanes);
}

// The weights of an eight-bit `Code`, rounded to bf16.
template <class Code>
struct Rounded : Code {
  using Format = Bf16Pairs;

  [[gnu::always_inline]] static __m512bh load(const std::byte* from, const typename Code::Group& group) {
    return _mm512_cvtne2ps_pbh(Code::load(from + 16, group), Code::load(from, group));
  }
};

// The order of the 32 weights that one step gives. Taking every fourth saves a shuffle, if the operands follow suit.
enum class Order { kNatural, kEveryFourth };

constexpr int input_at(Order order, int lane) { return order == Order::kNatural ? lane : lane % 8 * 4 + lane / 8; }

// A TableCode whose table is rounded to bf16. It has room for two groups.
template <WeightFormat kFormat, Order kOrder, int kGroupsInStep = 1>
struct RoundedTable : CodeBase<Unpack, 4> {
  using Format = Bf16Pairs;
  using Group = __m512i;
  using Table = TableCode<kFormat>;
  static constexpr int kGroups = kGroupsInStep;

  [[gnu::always_inline]] static Group group(const float* scale, const float* offset) {
    return Group(_mm512_cvtne2ps_pbh(TableCode<kFormat>::group(scale + kGroups - 1, offset + kGroups - 1),
                                     TableCode<kFormat>::group(scale, offset)));
  }
  [[gnu::always_inline]] static __m512bh load(const std::byte* from, Group table) {
    __m512i codes = _mm512_broadcast_i32x4(load_vector<__m128i>(from));
    if constexpr (kOrder == Order::kNatural) {
      codes = _mm512_shuffle_epi8(codes, lanes<std::uint8_t>([](int byte) { return byte / 8 * 2 + byte % 2; }));
    }
    codes = _mm512_srlv_epi16(codes, lanes<std::uint16_t>([](int lane) { return input_at(kOrder, lane) % 4 * 4; }));
    if constexpr (kGroups == 2) {
      codes =
          (codes & _mm512_set1_epi16(15)) | lanes<std::uint16_t>([](int lane) { return input_at(kOrder, lane) & 16; });
    }
    return __m512bh(_mm512_permutexvar_epi16(codes, table));
  }
};

// Calls use(Code()) with the Code that gives a panel's weights in bf16.
template <Order kOrder, class Use>
void with_rounded_code(const QuantizedPanel& panel, const Use& use) {
  using enum WeightFormat;
  if (panel.format == kInt4) return use(RoundedTable<kInt4, kOrder>());
  if (panel.format == kInt8) return use(Rounded<IntegerCode<Unpack, 8>>());
  if (panel.format == kFp8) return use(Rounded<Fp8Code<Unpack>>());
  if (panel.group_size < Bf16Pairs::kStep) return use(RoundedTable<kFp4, kOrder, 2>());
  use(RoundedTable<kFp4, kOrder>());
}

// Transposes, in place, kRows rows of 16 words, each in a vector, to 16 rows of kRows words.
template <int kRows>
[[gnu::always_inline]] inline void zip(__m512i (&vectors)[kRows]) {
  const __m512i low = lanes<std::int32_t>([](int lane) { return lane / 2 + lane % 2 * 16; });
  const __m512i high = lanes<std::int32_t>([](int lane) { return 8 + lane / 2 + lane % 2 * 16; });
#pragma GCC unroll 4
  for (int round = 1; round < kRows; round *= 2) {
    __m512i next[kRows];
#pragma GCC unroll 16
    for (int i = 0; i < kRows; ++i) {
      next[i] = _mm512_permutex2var_epi32(vectors[i / 2], i % 2 == 0 ? low : high, vectors[(kRows + i) / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kRows; ++i) vectors[i] = next[i];
  }
}

// The inverse.
template <int kRows>
[[gnu::always_inline]] inline void unzip(__m512i (&vectors)[kRows]) {
  const __m512i even = lanes<std::int32_t>([](int lane) { return 2 * lane; });
  const __m512i odd = lanes<std::int32_t>([](int lane) { return 2 * lane + 1; });
#pragma GCC unroll 4
  for (int round = 1; round < kRows; round *= 2) {
    __m512i next[kRows];
#pragma GCC unroll 16
    for (int i = 0; i < kRows; ++i) {
      next[i] =
          _mm512_permutex2var_epi32(vectors[2 * i % kRows], 2 * i < kRows ? even : odd, vectors[(2 * i + 1) % kRows]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kRows; ++i) vectors[i] = next[i];
  }
}

[[gnu::always_inline]] inline void add_to(float* values, __m512 terms) {
  _mm512_store_ps(values, _mm512_load_ps(values) + terms);
}

// An expand's rows are so short that they would spend their time in sums across vectors. So they are transposed, and
// vectors run across them. This gives the pairs of 16 rows, from row `first` and byte `begin` on.
constexpr int kExpandPairs = 8;
constexpr int kExpandBytes = 4 * kExpandPairs;

[[gnu::always_inline]] inline void transpose_rows(const Panel& panel, int first, std::int64_t begin,
                                                  __m512i (&weights)[kExpandPairs]) {
  const auto wanted = static_cast<__mmask16>((1 << least<std::int64_t>(kExpandBytes, 2 * panel.depth - begin) / 2) - 1);
  const bool dense = panel.row_bytes == kExpandBytes && wanted == 0xFFFF && panel.rows % 16 == 0;
  const auto row = [&](int index) {
    const std::byte* from = panel.data + least(first + index, panel.rows - 1) * panel.row_bytes + begin;
    return _mm256_maskz_loadu_epi16(wanted, prefetching_next(panel, from));
  };
#pragma GCC unroll 8
  for (int i = 0; i < kExpandPairs; ++i) {
    weights[i] =
        dense ? load_vector<__m512i>(prefetching_next(panel, panel.data + (first + 2 * i) * kExpandBytes + begin))
              : _mm512_inserti64x4(_mm512_castsi256_si512(row(2 * i)), row(2 * i + 1), 1);
  }
  unzip(weights);
}

inline void expand_pairs(const Panel& panel, const Inputs& inputs, Sums* sums) {
  for (std::int64_t begin = 0; begin < 2 * panel.depth; begin += kExpandBytes) {
    for (int first = 0; first < panel.rows; first += 16) {
      __m512i weights[kExpandPairs];
      transpose_rows(panel, first, begin, weights);
      for (int token = 0; token < inputs.tokens; ++token) {
        __m512 halves[2] = {};
#pragma GCC unroll 8
        for (int i = 0; i < kExpandPairs; ++i) {
          const __m512i pair = _mm512_set1_epi32(load_vector<std::int32_t>(inputs.operands[token] + begin + 4 * i));
          halves[i % 2] = _mm512_dpbf16_ps(halves[i % 2], __m512bh(weights[i]), __m512bh(pair));
        }
        add_to(sums[token].values + first, halves[0] + halves[1]);
      }
    }
  }
}

}  // namespace
}  // namespace moiety::cpu
