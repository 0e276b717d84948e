// The product with a transposed matrix, for any instruction set and weight format (see multiply.hpp and
// dequantize.hpp).
//
// The sum runs over the matrix's rows, so vectors run along them and an operand's values are broadcast. A block of the
// matrix is first staged: widened or decoded, and cut into strips that are two vectors wide. A lane of a staged vector,
// a word, holds one row's value in f32, or those of two rows in bf16.
//
// A `Words` type says which:
//   Format                as in multiply.hpp, with operands of the same form
//   join(first, second)   only for two rows: their words, from their values in f32
#pragma once

#include "backends/cpu/kernels/backward_kernels.hpp"
#include "backends/cpu/kernels/dequantize.hpp"

namespace moiety::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs its own copy

template <class Isa>
struct F32Words {
  using Format = F32Weights<Isa>;
};

// Where a staged block's words lie: [strip][row of words][two vectors].
template <class Words>
class Strips {
 public:
  using Floats = typename Words::Format::Isa::Floats;
  static constexpr int kLanes = sizeof(Floats) / sizeof(float);
  static constexpr int kColumns = 2 * kLanes;
  static constexpr int kRowBytes = 2 * sizeof(Floats);
  static constexpr int kRowsInWord = sizeof(float) / Words::Format::kOperandSize;

  explicit Strips(const Staged& block)
      : count((block.columns + kColumns - 1) / kColumns),
        // A product of pairs may run on to a multiple of kPanelWidth rows, as an operand's zeros do.
        rows(kRowsInWord == 1 ? block.rows : (block.rows + kPanelWidth - 1) / kPanelWidth * kPanelWidth),
        data_(block.data),
        // With the extra line, the pieces of one row do not crowd into the same sets.
        pitch_((rows / kRowsInWord * kRowBytes + kCacheLine - 1) / kCacheLine * kCacheLine | kCacheLine) {}

  std::byte* at(int strip, int row = 0) const { return data_ + strip * pitch_ + row / kRowsInWord * kRowBytes; }

  // Rows come in order. The first of a pair waits in their place for the second.
  [[gnu::always_inline]] void put(int row, int vector, Floats values) const {
    std::byte* place = at(vector >> 1, row) + (vector & 1) * sizeof(Floats);
    if constexpr (kRowsInWord == 2) {
      if (row % 2 == 1) values = Words::join(load_vector<Floats>(place), values);
    }
    __builtin_memcpy(place, &values, sizeof(values));
  }
  // From `vector` to the end of the last strip.
  [[gnu::always_inline]] void pad(int row, int vector) const {
    for (; vector < 2 * count; ++vector) put(row, vector, Floats{});
  }

  const int count;
  const int rows;

 private:
  std::byte* data_;
  std::int64_t pitch_;
};

template <class Format>
void stage_widened(const std::byte* const* rows, int first_row, const Staged& block) {
  using Isa = typename Format::Isa;
  const Strips<F32Words<Isa>> strips(block);
  const int whole = block.columns / Format::kStep;
  const int tail_bytes = block.columns % Format::kStep * Format::kStepBytes / Format::kStep;
  for (int row = first_row; row < least(first_row + kPanelWidth, strips.rows); ++row) {
    const std::byte* from = *rows++;
    int vector = 0;
    for (; vector + 2 <= whole; vector += 2) {
      strips.put(row, vector & ~1, Format::load(from + vector * Format::kStepBytes));
      strips.put(row, vector | 1, Format::load(from + (vector + 1) * Format::kStepBytes));
    }
    if (vector < whole) strips.put(row, vector, Format::load(from + vector * Format::kStepBytes));
    if (tail_bytes != 0) {
      typename Isa::Floats padded;
      Isa::copy_padded(&padded, from + whole * Format::kStepBytes, tail_bytes);
      strips.put(row, whole, Format::load(reinterpret_cast<const std::byte*>(&padded)));
    }
    strips.pad(row, whole + int{tail_bytes != 0});
  }
}

template <class Unpack>
void stage_plain(DType dtype, const std::byte* const* rows, int first_row, const Staged& block) {
  const auto stage = dtype == DType::kBF16  ? stage_widened<typename Unpack::Bf16>
                     : dtype == DType::kF16 ? stage_widened<typename Unpack::F16>
                                            : stage_widened<F32Weights<typename Unpack::Isa>>;
  stage(rows, first_row, block);
}

// `Code` gives f32.
template <class Words, class Code>
void stage_codes(const QuantizedPanel& panel, std::int64_t first_column, int first_row, const Staged& block) {
  constexpr int kLanes = Strips<Words>::kLanes;
  constexpr int kVectorBytes = kLanes * Code::kBits / 8;
  constexpr int kPieceBytes = kPackedDepth * Code::kBits / 8;
  constexpr int kPieceVectors = kPackedDepth / kLanes;
  constexpr int kPitch = kStagedRowBytes / Words::Format::kOperandSize / kGroupMultiple + 1;  // a row's most groups
  const Strips<Words> strips(block);

  const std::int64_t first_group = first_column / panel.group_size;
  const int groups = static_cast<int>((first_column + block.columns - 1) / panel.group_size - first_group + 1);
  float scales[kPanelWidth * kPitch + kLanes];
  float offsets[kPanelWidth * kPitch + kLanes];
  GroupReader<typename Code::Unpack, Code::kOffsets>::read(panel, panel.codes.rows, first_group, groups, kPitch,
                                                           Code::kFactor, scales, offsets);

  const std::int64_t row_bytes = panel.packed ? kPieceBytes : panel.codes.row_bytes;
  const std::int64_t piece_bytes = panel.packed ? kPanelWidth * kPieceBytes : kPieceBytes;
  const std::byte* codes = panel.codes.data + first_column / kPackedDepth * piece_bytes;
  const int whole = block.columns / kLanes;
  const int tail_bytes = (block.columns % kLanes * Code::kBits + 7) / 8;
  const std::int64_t group_vectors = panel.group_size / kLanes;
  const std::int64_t first_end = (first_group + 1) * group_vectors - first_column / kLanes;
  for (int row = 0; row < panel.codes.rows; ++row, codes += row_bytes) {
    const auto codes_of = [&](unsigned vector) {
      return codes + vector / kPieceVectors * piece_bytes + vector % kPieceVectors * kVectorBytes;
    };
    const auto group_at = [&](int index) {
      return Code::group(scales + row * kPitch + index, offsets + row * kPitch + index);
    };
    int vector = 0;
    for (int index = 0; index < groups; ++index) {
      const auto group = group_at(index);
      const int end = static_cast<int>(least<std::int64_t>(first_end + index * group_vectors, whole));
      for (; vector < end; ++vector) strips.put(first_row + row, vector, Code::load(codes_of(vector), group));
    }
    if (tail_bytes != 0) {
      std::byte padded[kVectorBytes] = {};
      __builtin_memcpy(padded, codes_of(whole), tail_bytes);
      strips.put(first_row + row, vector++, Code::load(padded, group_at(groups - 1)));
    }
    strips.pad(first_row + row, vector);
  }
  for (int row = first_row + panel.codes.rows; row < least(first_row + kPanelWidth, strips.rows); ++row) {
    strips.pad(row, 0);
  }
}

template <class Words, class Unpack, class Int4 = IntegerCode<Unpack, 4>, class Fp4 = Fp4Code<Unpack>>
void stage_quantized(const QuantizedPanel& panel, std::int64_t first_column, int first_row, const Staged& block) {
  const auto stage = panel.format == WeightFormat::kInt4   ? stage_codes<Words, Int4>
                     : panel.format == WeightFormat::kInt8 ? stage_codes<Words, IntegerCode<Unpack, 8>>
                     : panel.format == WeightFormat::kFp8  ? stage_codes<Words, Fp8Code<Unpack>>
                                                           : stage_codes<Words, Fp4>;
  stage(panel, first_column, first_row, block);
}

// Spreads the prefetch of the next block evenly over the steps of this one's product.
class BlockPrefetch {
 public:
  BlockPrefetch(const ByteRows& next, int steps)
      : next_(next), share_((next.count * ((next.bytes + kCacheLine - 1) / kCacheLine) + steps - 1) / steps) {}

  [[gnu::always_inline]] void step() {
    for (int line = 0; line < share_ && row_ < next_.count; ++line) {
      prefetch(next_.data, next_.offset + row_ * next_.pitch + done_);
      done_ += kCacheLine;
      if (done_ < next_.bytes) continue;
      done_ = 0;
      ++row_;
    }
  }

 private:
  ByteRows next_;
  int share_;
  int row_ = 0;
  int done_ = 0;
};

// A few tokens, whose operands stay in L1, by every strip.
template <class Words, int kTokens>
[[gnu::noinline]] void multiply_strips(const Staged& block, const Inputs& inputs, BlockSums* sums,
                                       BlockPrefetch& next) {
  if constexpr (kTokens > 1) {
    if (inputs.tokens < kTokens) return multiply_strips<Words, kTokens - 1>(block, inputs, sums, next);
  }
  using Format = typename Words::Format;
  using Floats = typename Format::Isa::Floats;
  using Register = typename Format::Register;
  using Layout = Strips<Words>;
  const Layout strips(block);
  const auto broadcast = [](const std::byte* word) __attribute__((always_inline)) {
    if constexpr (Layout::kRowsInWord == 1) {
      return load_vector<float>(word) - Floats{};
    } else {
      return Register(load_vector<std::uint32_t>(word) + typename Format::Isa::Ints{});
    }
  };
  const std::int64_t words = (block.rows + Layout::kRowsInWord - 1) / Layout::kRowsInWord;
  const std::byte* operands[kTokens];
  for (int token = 0; token < kTokens; ++token) operands[token] = inputs.operands[token];

  for (int strip = 0; strip < strips.count; ++strip) {
    next.step();
    const std::byte* weights = strips.at(strip);
    Floats totals[kTokens][2] = {};
#pragma GCC unroll 4
    for (std::int64_t word = 0; word < words; ++word, weights += Layout::kRowBytes) {
      const auto low = load_vector<Register>(weights);
      const auto high = load_vector<Register>(weights + sizeof(Register));
#pragma GCC unroll 8
      for (int token = 0; token < kTokens; ++token) {
        const Register operand = broadcast(operands[token] + word * sizeof(float));
        totals[token][0] = Format::accumulate(low, operand, totals[token][0]);
        totals[token][1] = Format::accumulate(high, operand, totals[token][1]);
      }
    }
    const int column = strip * Layout::kColumns;
#pragma GCC unroll 8
    for (int token = 0; token < kTokens; ++token) {
      float* values = sums[token].panels[column / kPanelWidth].values + column % kPanelWidth;
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const Floats total = load_vector<Floats>(values + half * Layout::kLanes) + totals[token][half];
        __builtin_memcpy(values + half * Layout::kLanes, &total, sizeof(total));
      }
    }
  }
}

template <class Words>
void multiply_staged(const Staged& block, const Inputs& inputs, BlockSums* sums, const ByteRows& next) {
  constexpr int kFit = 2 * Words::Format::Isa::kTileTokens;
  constexpr int kTokens = kFit < 8 ? kFit : 8;  // more would not find registers for their addresses
  const int passes = (inputs.tokens + kTokens - 1) / kTokens;
  BlockPrefetch prefetch(next, passes * Strips<Words>(block).count);
  for (int pass = 0, first = 0; pass < passes; ++pass) {
    const int count = (inputs.tokens - first) / (passes - pass);
    multiply_strips<Words, kTokens>(block, {inputs.operands + first, count}, sums + first, prefetch);
    first += count;
  }
}

template <class Unpack, class... FourBitCodes>
constexpr TransposedMultiplier kTransposedF32{stage_plain<Unpack>,
                                              stage_quantized<F32Words<typename Unpack::Isa>, Unpack, FourBitCodes...>,
                                              multiply_staged<F32Words<typename Unpack::Isa>>};

}  // namespace
}  // namespace moiety::cpu
