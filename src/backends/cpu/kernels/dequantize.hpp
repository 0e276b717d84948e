// Quantised weights in the product of multiply.hpp.
//
// Codes become f32 weights in registers, and are then summed exactly as f32 weights are. A few tokens take them
// straight from there. Many would pay for that again in each pass, so for them four rows at a time go through L1. The
// weights and the order of the sums are the same both ways, and so are the bits.
//
// An `Unpack` widens the codes of one vector of weights, reading no more than their bytes:
//   Isa, F16, Bf16    the instruction set, and its formats for those types
//   Codes, Halves     vectors of as many signed 32-bit and 16-bit lanes as Isa::Floats has
//   bytes(from)       unsigned, to Codes
//   signed_bytes      to Halves
//   nibbles           to Codes
//   e2m1              to Floats
// A `Code` is one format:
//   kBits
//   kFactor           what its scales must be multiplied by
//   load(from, scale, offset)
#pragma once

#include "backends/cpu/kernels/multiply.hpp"

namespace moiety::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs its own copy

template <class Unpacker, int kCodeBits>
struct CodeBase {
  using Unpack = Unpacker;
  using Isa = typename Unpack::Isa;
  using Floats = typename Isa::Floats;
  static constexpr int kBits = kCodeBits;
  static constexpr float kFactor = 1;
};

template <class Unpack, int kBits, class Floats = typename Unpack::Isa::Floats>
struct IntegerCode : CodeBase<Unpack, kBits> {
  [[gnu::always_inline]] static Floats load(const std::byte* from, Floats scale, Floats offset) {
    const auto codes = kBits == 4 ? Unpack::nibbles(from) : Unpack::bytes(from);
    return Unpack::Isa::fma(__builtin_convertvector(codes, Floats), scale, offset);
  }
};

template <class Unpack, class Floats = typename Unpack::Isa::Floats>
struct Fp8Code : CodeBase<Unpack, 8> {
  static constexpr float kFactor = 256;  // between the exponents' biases

  // The fields move to an f16's. Its top exponent bit, a copy of the sign until then, is set just for NaN: only that
  // code carries into it.
  [[gnu::always_inline]] static Floats unscaled(const std::byte* from) {
    auto halves = Unpack::signed_bytes(from) * 128;
    halves ^= (halves + 0x80) & 0x4000;
    return Unpack::F16::load(reinterpret_cast<const std::byte*>(&halves));
  }
  [[gnu::always_inline]] static Floats load(const std::byte* from, Floats scale, Floats /*offset*/) {
    return unscaled(from) * scale;
  }
};

template <class Unpack, class Floats = typename Unpack::Isa::Floats>
struct Fp4Code : CodeBase<Unpack, 4> {
  [[gnu::always_inline]] static Floats load(const std::byte* from, Floats scale, Floats /*offset*/) {
    return Unpack::e2m1(from) * scale;
  }
};

constexpr int kQuantizedBlockDepth = kBlockBytes / sizeof(float);

// The scales, and the offsets that stand for the zero points, of the groups that a tile's rows have in one block.
template <class Unpack>
struct GroupTable {
  using Floats = typename Unpack::Isa::Floats;
  static constexpr int kStep = sizeof(Floats) / sizeof(float);
  static constexpr int kSize = kQuantizedBlockDepth / kGroupMultiple + kStep;

  [[gnu::noinline]] void fill(int index, const QuantizedPanel& panel, int row, std::int64_t first_group, int groups,
                              float factor) {
    const std::int64_t own_row = panel.first_row + row;
    const std::int64_t scale_row = panel.block_rows == 1 ? own_row : own_row / panel.block_rows;
    for (int group = 0; group < groups; group += kStep) {
      Floats padded;
      const Floats scale = widen(panel.scale_dtype, read(panel.scales, scale_row, first_group + group, padded)) *
                           (panel.global_scale * factor);
      Floats zero = panel.default_zero - Floats{};
      if (panel.zeros.data != nullptr) {
        zero = __builtin_convertvector(Unpack::bytes(read(panel.zeros, own_row, first_group + group, padded)), Floats);
      }
      const Floats offset = -zero * scale;
      __builtin_memcpy(scales[index] + group, &scale, sizeof(scale));
      __builtin_memcpy(offsets[index] + group, &offset, sizeof(offset));
    }
  }

  alignas(Floats) float scales[kTileRows][kSize];
  alignas(Floats) float offsets[kTileRows][kSize];

 private:
  // A vector of entries. Those past the row's end mean nothing.
  static const std::byte* read(const GroupRows& rows, std::int64_t row, std::int64_t group, Floats& padded) {
    const std::byte* from = rows.data + row * rows.row_bytes + group * rows.entry_bytes;
    if (rows.end - from >= kStep * rows.entry_bytes) return from;
    padded = Floats{};
    __builtin_memcpy(&padded, from, rows.end - from);
    return reinterpret_cast<const std::byte*>(&padded);
  }

  static Floats widen(DType dtype, const std::byte* from) {
    if (dtype == DType::kBF16) return Unpack::Bf16::load(from);
    if (dtype == DType::kF16) return Unpack::F16::load(from);
    if (dtype == DType::kF8E4M3) return Fp8Code<Unpack>::unscaled(from) * Fp8Code<Unpack>::kFactor;
    if (dtype != DType::kF8E8M0) return load_vector<Floats>(from);
    const auto exponents = Unpack::bytes(from);
    const auto bits = exponents << 23 | (((exponents == 0) | (exponents == 0xFF)) & 0x400000);
    return load_vector<Floats>(&bits);
  }
};

// A tile's rows in one block of the depth.
template <class Code>
class CodeRows {
 public:
  using Floats = typename Code::Floats;
  static constexpr int kStep = sizeof(Floats) / sizeof(float);
  static constexpr int kStepBytes = kStep * Code::kBits / 8;

  CodeRows(const QuantizedPanel& panel, int first_row, int spacing, std::int64_t begin) {
    const std::int64_t depth = least<std::int64_t>(kQuantizedBlockDepth, panel.codes.depth - begin);
    const std::int64_t first_group = begin / panel.group_size;
    const int groups = static_cast<int>((begin + depth - 1) / panel.group_size - first_group + 1);
    steps_ = static_cast<int>(depth / kStep);
    group_steps_ = static_cast<int>(panel.group_size / kStep);
    first_end_ = static_cast<int>(((first_group + 1) * panel.group_size - begin) / kStep);
    last_group_ = groups - 1;
    tail_bytes_ = static_cast<int>(depth % kStep * Code::kBits + 7) / 8;
    for (int index = 0; index < kTileRows; ++index) {
      const int row = least(first_row + index * spacing, panel.codes.rows - 1);
      rows_[index] = panel.codes.data + row * panel.codes.row_bytes + begin * Code::kBits / 8;
      table_.fill(index, panel, row, first_group, groups, Code::kFactor);
    }
  }

  int padded_depth() const { return (steps_ + (tail_bytes_ != 0 ? 1 : 0)) * kStep; }

  // Calls visit(step, load) for each step, where load(row) gives that row's weights. Those past the depth are finite
  // if the scale is, and meet an operand's zeros.
  template <class Visit>
  [[gnu::always_inline]] void for_each_step(const Visit& visit) const {
    const auto visit_at = [&](const TileRows& rows, std::int64_t offset, std::int64_t step, int group)
        __attribute__((always_inline)) {
      visit(
          step, [&](int row) __attribute__((always_inline)) {
            return Code::load(rows[row] + offset, table_.scales[row][group] - Floats{},
                              table_.offsets[row][group] - Floats{});
          });
    };
    const TileRows rows{rows_[0], rows_[1], rows_[2], rows_[3]};
    const int steps = steps_;
    std::int64_t step = 0;
    for (int group = 0, end = first_end_; step < steps; ++group, end += group_steps_) {
      prefetch(rows, step * kStepBytes + kLongRow);
      for (const int last = least(end, steps); step < last; ++step) visit_at(rows, step * kStepBytes, step, group);
    }
    if (tail_bytes_ == 0) return;
    std::byte padded[kTileRows][kStepBytes] = {};
    for (int row = 0; row < kTileRows; ++row) __builtin_memcpy(padded[row], rows[row] + step * kStepBytes, tail_bytes_);
    visit_at({padded[0], padded[1], padded[2], padded[3]}, 0, step, last_group_);
  }

 private:
  GroupTable<typename Code::Unpack> table_;
  TileRows rows_;
  int steps_;
  int group_steps_;
  int first_end_;  // the step at which the first group ends
  int last_group_;
  int tail_bytes_;
};

// Decoding needs some of the registers that a full tile has.
template <class Isa>
constexpr int kFewTokens = Isa::kTileTokens * 2 / 3;

template <class Code, int kTokens = kFewTokens<typename Code::Isa>>
void multiply_few(const QuantizedPanel& panel, const std::byte* const* operands, int tokens, Sums* sums) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) return multiply_few<Code, kTokens - 1>(panel, operands, tokens, sums);
  }
  // Each of a tile's rows comes from its own quarter of the panel, so that memory is read in four long runs.
  const int tiles = (panel.codes.rows + kTileRows - 1) / kTileRows;
  for (int first = 0; first < tiles; ++first) {
    for (std::int64_t begin = 0; begin < panel.codes.depth; begin += kQuantizedBlockDepth) {
      const CodeRows<Code> rows(panel, first, tiles, begin);
      const std::byte* starts[kTokens];
      for (int token = 0; token < kTokens; ++token) starts[token] = operands[token] + begin * sizeof(float);
      Tile<F32Weights<typename Code::Isa>, kTokens> tile;
      rows.for_each_step([&](std::int64_t step, const auto& load)
                             __attribute__((always_inline)) { tile.add(load, starts, step); });
      tile.finish(sums, first, tiles);
    }
  }
}

template <class Code>
void multiply_many(const QuantizedPanel& panel, const std::byte* const* operands, int tokens, Sums* sums) {
  using Isa = typename Code::Isa;
  using Floats = typename Isa::Floats;
  // A cache line more than a block, so that the rows do not crowd into the same sets.
  Floats weights[kTileRows][(kBlockBytes + kCacheLine) / sizeof(Floats)];
  const int passes = (tokens + Isa::kTileTokens - 1) / Isa::kTileTokens;
  for (std::int64_t begin = 0; begin < panel.codes.depth; begin += kQuantizedBlockDepth) {
    for (int first_row = 0; first_row < panel.codes.rows; first_row += kTileRows) {
      const CodeRows<Code> rows(panel, first_row, 1, begin);
      rows.for_each_step([&](std::int64_t step, const auto& load) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int row = 0; row < kTileRows; ++row) weights[row][step] = load(row);
      });
      const Block block{
          .panel = {reinterpret_cast<const std::byte*>(weights), sizeof(weights[0]), rows.padded_depth(), kTileRows},
          .end_row = 1,
          .spacing = 1,
          .operand_offset = begin * std::int64_t{sizeof(float)},
          .first_column = first_row};
      for (int pass = 0, first = 0; pass < passes; ++pass) {
        const int count = (tokens - first) / (passes - pass);
        multiply_tile<F32Weights<Isa>>(block, operands + first, count, sums + first);
        first += count;
      }
    }
  }
}

template <class Code>
void multiply_codes(const QuantizedPanel& panel, const std::byte* const* operands, int tokens, Sums* sums) {
  if (tokens <= kFewTokens<typename Code::Isa>) return multiply_few<Code>(panel, operands, tokens, sums);
  multiply_many<Code>(panel, operands, tokens, sums);
}

template <class Unpack>
void multiply_quantized(const QuantizedPanel& panel, const std::byte* const* operands, int tokens, Sums* sums) {
  const auto multiply = panel.format == WeightFormat::kInt4   ? multiply_codes<IntegerCode<Unpack, 4>>
                        : panel.format == WeightFormat::kInt8 ? multiply_codes<IntegerCode<Unpack, 8>>
                        : panel.format == WeightFormat::kFp8  ? multiply_codes<Fp8Code<Unpack>>
                                                              : multiply_codes<Fp4Code<Unpack>>;
  multiply(panel, operands, tokens, sums);
}

}  // namespace
}  // namespace moiety::cpu
