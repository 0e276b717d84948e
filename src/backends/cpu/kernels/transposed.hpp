// The product with a transposed matrix, for any instruction set and weight format (see multiply.hpp and
// dequantize.hpp).
//
// The sum runs over the matrix's rows, so vectors run along them and an operand's values are broadcast. A block of the
// matrix is first staged: widened or decoded, and cut into strips that are two vectors wide. A lane of a staged vector,
// a word, holds one row's value in f32, or those of two rows in bf16. The `Format` of the operands says which.
#pragma once

#include "backends/cpu/kernels/backward_kernels.hpp"
#include "backends/cpu/kernels/dequantize.hpp"

namespace moiety::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs its own copy

// Where a staged block's words lie: [strip][row of words][two vectors].
template <class Format>
class Strips {
 public:
  using Floats = typename Format::Isa::Floats;
  static constexpr int kLanes = sizeof(Floats) / sizeof(float);
  static constexpr int kColumns = 2 * kLanes;
  static constexpr int kRowBytes = 2 * sizeof(Floats);
  static constexpr int kRowsInWord = sizeof(float) / Format::kOperandSize;

  explicit Strips(const Staged& block)
      : count((block.columns + kColumns - 1) / kColumns),
        // A product of pairs may run on to a multiple of kPanelWidth rows, as an operand's zeros do.
        rows(kRowsInWord == 1 ? block.rows : (block.rows + kPanelWidth - 1) / kPanelWidth * kPanelWidth),
        data_(block.data),
        // With the extra line, the pieces of one row do not crowd into the same sets.
        pitch_((rows / kRowsInWord * kRowBytes + kCacheLine - 1) / kCacheLine * kCacheLine | kCacheLine) {}

  std::byte* at(int strip, int row = 0) const { return data_ + strip * pitch_ + row / kRowsInWord * kRowBytes; }

  // These two are for words of f32.
  [[gnu::always_inline]] void put(int row, int vector, Floats values) const {
    __builtin_memcpy(at(vector >> 1, row) + (vector & 1) * sizeof(Floats), &values, sizeof(values));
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
  const Strips<F32Weights<Isa>> strips(block);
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

// The codes of one panel in a block's columns, with their scales. A step is as many as one `Code::load` takes.
template <class Code>
class BlockCodes {
 public:
  static constexpr int kStep = Code::Format::kStep;
  static constexpr int kStepBytes = kStep * Code::kBits / 8;

  BlockCodes(const QuantizedPanel& panel, std::int64_t first_column, int columns)
      : whole_steps(columns / kStep),
        tail_bytes((columns % kStep * Code::kBits + 7) / 8),
        row_bytes_(panel.packed ? kPieceBytes : panel.codes.row_bytes),
        piece_bytes_(panel.packed ? kPanelWidth * kPieceBytes : kPieceBytes),
        codes_(panel.codes.data + first_column / kPackedDepth * piece_bytes_) {
    const std::int64_t first_group = first_column / panel.group_size;
    std::int64_t group_end = (first_group + 1) * panel.group_size - first_column;
    for (int step = 0, group = 0; step * kStep < columns; ++step) {
      for (; step * kStep >= group_end; group_end += panel.group_size) ++group;
      group_of_[step] = group;
    }
    const auto groups = static_cast<int>((first_column + columns - 1) / panel.group_size - first_group + 1);
    Reader::read(panel, panel.codes.rows, first_group, groups, kPitch, Code::kFactor, scales_, offsets_);
  }

  [[gnu::always_inline]] auto load(int row, int step) const { return Code::load(codes(row, step), group(row, step)); }
  // The step after the whole ones. Its weights past the last column mean nothing.
  auto load_tail(int row) const {
    std::byte padded[kStepBytes] = {};
    __builtin_memcpy(padded, codes(row, whole_steps), tail_bytes);
    return Code::load(padded, group(row, whole_steps));
  }

  const int whole_steps;
  const int tail_bytes;

 private:
  using Reader = GroupReader<typename Code::Unpack, Code::kOffsets>;
  static constexpr int kMostColumns = kStagedRowBytes / Code::Format::kOperandSize;
  static constexpr int kPitch = kMostColumns / kGroupMultiple + 1;  // a row's most groups
  static constexpr int kPieceBytes = kPackedDepth * Code::kBits / 8;
  static constexpr int kPieceSteps = kPackedDepth / kStep;

  [[gnu::always_inline]] const std::byte* codes(int row, unsigned step) const {
    return codes_ + row * row_bytes_ + step / kPieceSteps * piece_bytes_ + step % kPieceSteps * kStepBytes;
  }
  [[gnu::always_inline]] auto group(int row, int step) const {
    const int entry = row * kPitch + group_of_[step];
    return Code::group(scales_ + entry, offsets_ + entry);
  }

  std::int64_t row_bytes_;
  std::int64_t piece_bytes_;
  const std::byte* codes_;
  int group_of_[kMostColumns / kStep];
  float scales_[kPanelWidth * kPitch + Reader::kStep];
  float offsets_[kPanelWidth * kPitch + Reader::kStep];
};

// `Code` gives f32. A strip's rows are written in turn, so that the stores run through memory.
template <class Code>
void stage_codes(const QuantizedPanel& panel, std::int64_t first_column, int first_row, const Staged& block) {
  const Strips<typename Code::Format> strips(block);
  const BlockCodes<Code> codes(panel, first_column, block.columns);
  const int rows = panel.codes.rows;
  const int whole = codes.whole_steps;
  for (int strip = 0; strip < whole / 2; ++strip) {
    for (int row = 0; row < rows; ++row) {
      const auto low = codes.load(row, 2 * strip);
      const auto high = codes.load(row, 2 * strip + 1);
      strips.put(first_row + row, 2 * strip, low);
      strips.put(first_row + row, 2 * strip + 1, high);
    }
  }
  for (int row = 0; whole / 2 < strips.count && row < rows; ++row) {
    if (whole % 2 == 1) strips.put(first_row + row, whole - 1, codes.load(row, whole - 1));
    if (codes.tail_bytes != 0) strips.put(first_row + row, whole, codes.load_tail(row));
    strips.pad(first_row + row, whole + int{codes.tail_bytes != 0});
  }
}

template <class Unpack, class Int4 = IntegerCode<Unpack, 4>, class Fp4 = Fp4Code<Unpack>>
void stage_quantized(const QuantizedPanel& panel, std::int64_t first_column, int first_row, const Staged& block) {
  const auto stage = panel.format == WeightFormat::kInt4   ? stage_codes<Int4>
                     : panel.format == WeightFormat::kInt8 ? stage_codes<IntegerCode<Unpack, 8>>
                     : panel.format == WeightFormat::kFp8  ? stage_codes<Fp8Code<Unpack>>
                                                           : stage_codes<Fp4>;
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
template <class Format, int kTokens>
[[gnu::noinline]] void multiply_strips(const Staged& block, const Inputs& inputs, BlockSums* sums,
                                       BlockPrefetch& next) {
  if constexpr (kTokens > 1) {
    if (inputs.tokens < kTokens) return multiply_strips<Format, kTokens - 1>(block, inputs, sums, next);
  }
  using Floats = typename Format::Isa::Floats;
  using Register = typename Format::Register;
  using Layout = Strips<Format>;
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

template <class Format>
void multiply_staged(const Staged& block, const Inputs& inputs, BlockSums* sums, const ByteRows& next) {
  constexpr int kFit = 2 * Format::Isa::kTileTokens;
  constexpr int kTokens = kFit < 8 ? kFit : 8;  // more would not find registers for their addresses
  const int passes = (inputs.tokens + kTokens - 1) / kTokens;
  BlockPrefetch prefetch(next, passes * Strips<Format>(block).count);
  for (int pass = 0, first = 0; pass < passes; ++pass) {
    const int count = (inputs.tokens - first) / (passes - pass);
    multiply_strips<Format, kTokens>(block, {inputs.operands + first, count}, sums + first, prefetch);
    first += count;
  }
}

template <class Unpack, class... FourBitCodes>
constexpr TransposedMultiplier kTransposedF32{stage_plain<Unpack>, stage_quantized<Unpack, FourBitCodes...>,
                                              multiply_staged<F32Weights<typename Unpack::Isa>>};

}  // namespace
}  // namespace moiety::cpu
