// Four-bit weights times 16-bit integers, with AVX2.
//
// vpmaddwd multiplies sixteen pairs where an FMA multiplies eight, and a code becomes its operand by a shift and a
// mask. So a token's values get a copy in fixed point, in which each *block* of 16 has its own power of two. A vector's
// lane sums one block, exactly. The scales of the block and of the weights are then applied in f32.
//
// An outlier would cost the rest of its block their bits. Such a block is zero in the copy, and is multiplied in f32
// instead, as is one with a NaN or an infinity. Which blocks those are depends on the token alone.
#pragma once

#include "backends/cpu/kernels/avx2.hpp"

namespace moiety::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs its own copy

using Lanes = Unpack::Codes;

constexpr int kFixedBlock = kGroupMultiple;
constexpr int kChunkDepth = 8 * kFixedBlock;  // its codes are a cache line
// The block of a chunk that each lane sums. Two shuffles within the halves of vectors give this order.
constexpr Lanes kBlockOfLane{0, 1, 4, 5, 2, 3, 6, 7};

struct Chunk {
  __m256i pairs[8];  // a lane of vector 4h + i has its block's values 8h + i and 8h + i + 4, as the codes' words do
  Floats totals;     // of each block's integers, for the zero point
  Floats units;      // what an integer's 1 stands for
};

// An operand's f32 values, followed by its chunks, and then by a list of the blocks that stay in f32.
struct FixedOperand {
  static constexpr std::int32_t kEndOfList = INT32_MAX;

  static std::int64_t padded(std::int64_t depth) { return (depth + kPanelWidth - 1) / kPanelWidth * kPanelWidth; }
  static std::int64_t chunk_count(std::int64_t depth) { return (depth + kChunkDepth - 1) / kChunkDepth; }
  static std::int64_t chunks_offset(std::int64_t depth) { return padded(depth) * sizeof(float); }
  static std::int64_t list_offset(std::int64_t depth) {
    return chunks_offset(depth) + chunk_count(depth) * sizeof(Chunk);
  }
  static std::int64_t bytes(std::int64_t depth) {
    return chunk_count(depth) * sizeof(Chunk) + (padded(depth) / kFixedBlock + 1) * sizeof(std::int32_t);
  }
};

// The bits of a magnitude order as integers do, with infinity and NaN on top.
inline Lanes magnitudes(Floats values) { return Lanes(values) & INT32_MAX; }

// The biased exponent of the median of the magnitudes that are not zero.
inline int median_exponent(const float* values, std::int64_t count) {
  const auto count_above = [&](std::int32_t bits) {
    Lanes counts{};
    for (std::int64_t i = 0; i < count; i += 8) counts -= magnitudes(load_vector<Floats>(values + i)) > bits;
    std::int64_t total = 0;
    for (int lane = 0; lane < 8; ++lane) total += counts[lane];
    return total;
  };
  const std::int64_t nonzero = count_above(0);
  int exponent = 0;
  for (int bit = 128; bit > 0; bit /= 2) {
    if (2 * count_above(((exponent + bit) << 23) - 1) > nonzero) exponent += bit;
  }
  return exponent;
}

// Transposes a chunk's values, so that vector i holds value i of each lane's block.
inline void spread_blocks(const float* values, Floats (&to)[kFixedBlock]) {
  for (int first = 0; first < kFixedBlock; first += 4) {
    const auto quads = [&](int lane) {
      return _mm256_loadu2_m128(values + kBlockOfLane[lane + 4] * kFixedBlock + first,
                                values + kBlockOfLane[lane] * kFixedBlock + first);
    };
    const Floats low[] = {_mm256_unpacklo_ps(quads(0), quads(1)), _mm256_unpacklo_ps(quads(2), quads(3))};
    const Floats high[] = {_mm256_unpackhi_ps(quads(0), quads(1)), _mm256_unpackhi_ps(quads(2), quads(3))};
    to[first] = _mm256_shuffle_ps(low[0], low[1], 0x44);
    to[first + 1] = _mm256_shuffle_ps(low[0], low[1], 0xEE);
    to[first + 2] = _mm256_shuffle_ps(high[0], high[1], 0x44);
    to[first + 3] = _mm256_shuffle_ps(high[0], high[1], 0xEE);
  }
}

// Returns the lanes that it leaves zero: those whose block has a value with an exponent above `most_exponent`, or is
// too small for f32 to hold its unit.
inline Lanes round_chunk(const float* values, int most_exponent, Chunk& chunk) {
  constexpr int kFractionBits = 14;  // below the leading bit of a block's greatest value
  Floats spread[kFixedBlock];
  spread_blocks(values, spread);
  Lanes greatest{};
  for (const Floats each : spread) greatest = magnitudes(each) > greatest ? magnitudes(each) : greatest;
  const Lanes exponent = greatest >> 23;
  const Lanes fits = (exponent <= most_exponent) & (exponent > kFractionBits);
  const Lanes unit_exponent = fits ? exponent - kFractionBits : 127;
  const auto per_unit = Floats((254 - unit_exponent) << 23);

  Lanes totals{};
  const auto integers = [&](int i) {
    const auto nearest = Lanes(_mm256_cvtps_epi32(Floats(Lanes(spread[i]) & fits) * per_unit));
    const Lanes clamped = nearest > INT16_MAX ? INT16_MAX : nearest;
    totals += clamped;
    return Avx2::Ints(clamped);
  };
  for (int i = 0; i < 8; ++i) {
    const int first = i / 4 * 8 + i % 4;
    chunk.pairs[i] = __m256i((integers(first) & 0xFFFF) | integers(first + 4) << 16);
  }
  chunk.totals = __builtin_convertvector(totals, Floats);
  chunk.units = Floats(unit_exponent << 23);
  return ~fits & (greatest != 0);
}

inline void append_fixed_point(std::byte* operand, std::int64_t depth) {
  // So no unit is more than half of the step that bf16 has at the row's median.
  constexpr int kMostAboveMedian = 6;
  const auto* values = reinterpret_cast<const float*>(operand);
  const std::int64_t count = FixedOperand::padded(depth);
  const int most_exponent = least(median_exponent(values, count) + kMostAboveMedian, 254);
  auto* chunk = reinterpret_cast<Chunk*>(operand + FixedOperand::chunks_offset(depth));
  auto* list = reinterpret_cast<std::int32_t*>(operand + FixedOperand::list_offset(depth));
  for (std::int64_t first = 0; first < count; first += kChunkDepth) {
    float padded[kChunkDepth];
    const float* from = values + first;
    if (count - first < kChunkDepth) {
      __builtin_memset(padded, 0, sizeof(padded));
      from = static_cast<const float*>(__builtin_memcpy(padded, from, (count - first) * sizeof(float)));
    }
    const Lanes left_out = round_chunk(from, most_exponent, *chunk++);
    for (int block = 0; block < 8; ++block) {  // kBlockOfLane is its own inverse
      if (left_out[kBlockOfLane[block]] != 0) *list++ = static_cast<std::int32_t>(first / kFixedBlock + block);
    }
  }
  *list = FixedOperand::kEndOfList;
}

// These two are `Code`s with two more members:
//   word(codes, i)     as an integer from 0 to 24, code i of the four in each 16-bit lane
//   zero(group)        the integer that stands for a weight of zero, negated
template <bool kHasZeros>
struct FixedInt4 : CodeBase<Unpack, 4> {
  static constexpr Offsets kOffsets = kHasZeros ? Offsets::kUnscaled : Offsets::kUnread;

  [[gnu::always_inline]] static __m256i word(__m256i codes, int i) {
    const __m256i shifted = i == 0 ? codes : _mm256_srli_epi16(codes, 4 * i);
    return i == 3 ? shifted : shifted & _mm256_set1_epi16(15);
  }
  [[gnu::always_inline]] static Floats zero(const Group& group) { return kHasZeros ? group.offset : -8 - Floats{}; }
  // For a lone token it is cheaper to shift the sums than the codes. They are the same integers.
  [[gnu::always_inline]] static Lanes products(const __m256i (&halves)[2], const Chunk& chunk) {
    const auto term = [&](int half, int i) {
      const __m256i weights = i == 3 ? word(halves[half], i) : halves[half] & _mm256_set1_epi16(15 << 4 * i);
      return Lanes(_mm256_madd_epi16(weights, chunk.pairs[4 * half + i]));
    };
    const auto terms = [&](int i) { return term(0, i) + term(1, i); };
    return (((terms(2) >> 4) + terms(1)) >> 4) + (terms(0) + terms(3));
  }
  [[gnu::always_inline]] static Floats load(const std::byte* from, const Group& group) {
    return (__builtin_convertvector(Unpack::nibbles(from), Floats) + zero(group)) * group.scale;
  }
};

// Twice an E2M1 value is an integer.
struct FixedFp4 : CodeBase<Unpack, 4> {
  static constexpr float kFactor = 0.5F;
  static constexpr Offsets kOffsets = Offsets::kUnread;

  [[gnu::always_inline]] static __m256i word(__m256i codes, int i) {
    const __m128i table = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
    const __m256i nibbles = (i % 2 == 0 ? codes : _mm256_srli_epi16(codes, 4)) & _mm256_set1_epi8(15);
    const __m256i bytes = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), nibbles);
    return i < 2 ? bytes & _mm256_set1_epi16(255) : _mm256_srli_epi16(bytes, 8);
  }
  [[gnu::always_inline]] static Floats zero(const Group& /*group*/) { return -12 - Floats{}; }
  [[gnu::always_inline]] static Floats load(const std::byte* from, const Group& group) {
    return Unpack::e2m1(from) * 2 * group.scale;
  }
};

// A panel's product over a part of the depth for which a few tokens' chunks stay in L1. With kOneGroup, no chunk spans
// two groups.
template <class Code, bool kOneGroup>
class FixedProduct {
 public:
  static constexpr int kChunks = 16;
  static constexpr int kDepth = kChunks * kChunkDepth;
  static constexpr int kPassTokens = 4;
  static_assert(Span<Code>::kGroups * kGroupMultiple % kDepth == 0);

  FixedProduct(const Span<Code>& span, std::int64_t begin)
      : span_(span),
        panel_(span.panel.codes),
        begin_(begin),
        depth_(static_cast<int>(least<std::int64_t>(kDepth, span.end - begin))) {
    // Lanes past the depth take the last group, since what follows it in the table may be NaN.
    const auto last = static_cast<std::int32_t>((span.end - span.begin - 1) / kFixedBlock);
    const auto group_blocks = static_cast<float>(span.panel.group_size) / kFixedBlock;
    Lanes blocks = kBlockOfLane + static_cast<std::int32_t>((begin - span.begin) / kFixedBlock);
    for (int chunk = 0; chunk * kChunkDepth < depth_; ++chunk, blocks += 8) {
      const Floats middles = __builtin_convertvector(blocks < last ? blocks : last, Floats) + 0.5F;
      const Lanes groups = __builtin_convertvector(middles / group_blocks, Lanes);
      first_group_[chunk] = groups[0];
      lane_groups_[chunk] = groups - groups[0];
    }
  }

  void multiply(const Inputs& inputs, Sums* sums) const {
    const int passes = (inputs.tokens + kPassTokens - 1) / kPassTokens;
    for (int pass = 0, first = 0; pass < passes; ++pass) {
      const int count = (inputs.tokens - first) / (passes - pass);
      multiply_pass(inputs.operands + first, count, sums + first, pass * kPanelWidth / passes,
                    (pass + 1) * kPanelWidth / passes);
      first += count;
    }
  }

 private:
  using Group = typename Code::Group;

  // It prefetches the next panel's rows from `first_ahead` up to `end_ahead`.
  template <int kTokens = kPassTokens>
  [[gnu::noinline]] void multiply_pass(const std::byte* const* operands, int tokens, Sums* sums, int first_ahead,
                                       int end_ahead) const {
    if constexpr (kTokens > 1) {
      if (tokens < kTokens) return multiply_pass<kTokens - 1>(operands, tokens, sums, first_ahead, end_ahead);
    }
    // Few tokens wait for memory, which is faster in two runs than in one. So the halves of the panel take turns.
    constexpr int kRows = kTokens <= 2 ? 2 : 1;
    const int spacing = (panel_.rows + kRows - 1) / kRows;
    const int whole_chunks = depth_ / kChunkDepth;
    const int tail_bytes = (depth_ % kChunkDepth + 1) / 2;
    const Chunk* chunks[kTokens];
    for (int token = 0; token < kTokens; ++token) {
      chunks[token] = reinterpret_cast<const Chunk*>(operands[token] + FixedOperand::chunks_offset(panel_.depth)) +
                      begin_ / kChunkDepth;
    }

    Floats by_row[kTokens][kPanelWidth];
    for (int first = 0; first < spacing; ++first) {
      const std::byte* codes[kRows];
      const float* entries[kRows];
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        const int row = least(first + i * spacing, panel_.rows - 1);
        codes[i] = panel_.data + row * panel_.row_bytes + begin_ / 2;
        entries[i] = span_.entry(row, 0);
      }
      const std::int64_t ahead = first >= first_ahead && first < end_ahead ? kPanelWidth * panel_.row_bytes : 0;
      Floats lanes[kRows][kTokens] = {};
      for (std::int64_t chunk = 0; chunk < whole_chunks; ++chunk) {
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) {
          prefetch(codes[i] + chunk * kCacheLine, ahead);
          add_chunk(codes[i] + chunk * kCacheLine, entries[i], chunks, chunk, lanes[i]);
        }
      }
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        if (tail_bytes != 0) {
          const std::byte* tail = codes[i] + whole_chunks * kCacheLine;
          prefetch(tail, ahead);
          add_chunk(padded_line(tail, tail_bytes).bytes, entries[i], chunks, whole_chunks, lanes[i]);
        }
#pragma GCC unroll 8
        for (int token = 0; token < kTokens; ++token) by_row[token][first + i * spacing] = lanes[i][token];
      }
    }
    for (int token = 0; token < kTokens; ++token) finish(operands[token], by_row[token], sums[token]);
  }

  struct Line {
    std::byte bytes[kCacheLine];
  };
  [[gnu::noinline]] static Line padded_line(const std::byte* from, int bytes) {
    Line line{};
    __builtin_memcpy(line.bytes, from, bytes);
    return line;
  }

  template <int kTokens>
  [[gnu::always_inline]] void add_chunk(const std::byte* codes, const float* entries,
                                        const Chunk* const (&chunks)[kTokens], std::int64_t chunk,
                                        Floats (&lanes)[kTokens]) const {
    const auto first = load_vector<Floats>(codes);
    const auto second = load_vector<Floats>(codes + sizeof(Floats));
    const __m256i halves[] = {__m256i(_mm256_shuffle_ps(first, second, 0x88)),
                              __m256i(_mm256_shuffle_ps(first, second, 0xDD))};
    Lanes products[kTokens] = {};
    if constexpr (kTokens == 1 && requires { Code::products(halves, chunks[0][chunk]); }) {
      products[0] = Code::products(halves, chunks[0][chunk]);
    } else {
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        const __m256i weights = Code::word(halves[i / 4], i % 4);
#pragma GCC unroll 8
        for (int token = 0; token < kTokens; ++token) {
          products[token] += Lanes(_mm256_madd_epi16(weights, chunks[token][chunk].pairs[i]));
          asm("" : "+x"(products[token]));  // or the compiler reorders the sum, and spills its terms
        }
      }
    }
    const Group group = group_of(entries + first_group_[chunk], chunk);
#pragma GCC unroll 8
    for (int token = 0; token < kTokens; ++token) {
      // A block's sum is below 2^24, so nothing is rounded until it is scaled.
      const Chunk& own = chunks[token][chunk];
      const Floats sum =
          _mm256_fmadd_ps(Code::zero(group), own.totals, __builtin_convertvector(products[token], Floats));
      lanes[token] = _mm256_fmadd_ps(sum * group.scale, own.units, lanes[token]);
    }
    asm("" ::: "memory");  // or it keeps the chunks for the next row, in more registers than there are
  }

  [[gnu::always_inline]] Group group_of(const float* entry, std::int64_t chunk) const {
    if constexpr (kOneGroup) return Span<Code>::group(entry);
    const auto pick = [&](const float* from) {
      return _mm256_permutevar8x32_ps(load_vector<Floats>(from), __m256i(lane_groups_[chunk]));
    };
    return {pick(entry), pick(Span<Code>::offset_of(entry))};
  }

  // Adds the blocks that stay in f32, and sums across each row's lanes.
  void finish(const std::byte* operand, Floats (&by_row)[kPanelWidth], Sums& sums) const {
    const auto* block = reinterpret_cast<const std::int32_t*>(operand + FixedOperand::list_offset(panel_.depth));
    while (*block < begin_ / kFixedBlock) ++block;
    for (; *block < (begin_ + depth_ + kFixedBlock - 1) / kFixedBlock; ++block) {
      add_in_f32(operand, std::int64_t{*block} * kFixedBlock, by_row);
    }
    for (int row = panel_.rows; row % 4 != 0; ++row) by_row[row] = Floats{};
    add_totals(by_row, panel_.rows, sums);
  }

  void add_in_f32(const std::byte* operand, std::int64_t first, Floats (&by_row)[kPanelWidth]) const {
    const auto low = load_vector<Floats>(operand + first * sizeof(float));
    const auto high = load_vector<Floats>(operand + first * sizeof(float) + sizeof(Floats));
    const auto index = static_cast<int>((first - span_.begin) / span_.panel.group_size);
    const std::int64_t bytes = (panel_.depth - first + 1) / 2;
    for (int row = 0; row < panel_.rows; ++row) {
      const std::byte* codes = panel_.data + row * panel_.row_bytes + first / 2;
      std::byte padded[kFixedBlock / 2] = {};
      if (bytes < kFixedBlock / 2) codes = static_cast<const std::byte*>(__builtin_memcpy(padded, codes, bytes));
      const Group group = span_.group(row, index);
      by_row[row] = Avx2::fma(Code::load(codes, group), low, by_row[row]);
      by_row[row] = Avx2::fma(Code::load(codes + kFixedBlock / 4, group), high, by_row[row]);
    }
  }

  const Span<Code>& span_;
  const Panel& panel_;
  std::int64_t begin_;
  int depth_;
  int first_group_[kChunks];    // of each chunk, counted in the span
  Lanes lane_groups_[kChunks];  // counted from that
};

template <class Code>
void multiply_fixed(const QuantizedPanel& panel, const Inputs& inputs, Sums* sums) {
  const bool one_group = panel.group_size % kChunkDepth == 0 || panel.group_size >= panel.codes.depth;
  for (Span<Code> span(panel); span.start_at(span.end);) {
    for (std::int64_t begin = span.begin; begin < span.end; begin += FixedProduct<Code, true>::kDepth) {
      one_group ? FixedProduct<Code, true>(span, begin).multiply(inputs, sums)
                : FixedProduct<Code, false>(span, begin).multiply(inputs, sums);
    }
  }
}

}  // namespace
}  // namespace moiety::cpu
