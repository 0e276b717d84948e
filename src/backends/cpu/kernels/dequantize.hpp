// Quantised weights in the product of multiply.hpp.
//
// Codes become weights in registers, and are then summed exactly as plain weights are. A few tokens take them straight
// from there. Many would pay for that again in each pass, so for them four rows at a time go through L1. The weights
// and the order of the sums are the same both ways, and so are the bits.
//
// An `Unpack` widens the codes of one vector of weights, reading no more than their bytes:
//   Isa, F16, Bf16    the instruction set, and its formats for those types
//   Codes, Halves     vectors of as many signed 32-bit and 16-bit lanes as Isa::Floats has
//   bytes(from)       unsigned, to Codes
//   signed_bytes      to Halves
//   nibbles           to Codes
//   e2m1              to Floats
// A `Code` is one format:
//   Unpack, Format          the Format is that of the weights which it gives
//   kBits
//   kFactor                 what its scales must be multiplied by
//   kGroups                 how many groups one step may span
//   group(scale, offset)    a Group: what `load` needs of those entries of a GroupTable
//   load(from, group)
#pragma once

#include "backends/cpu/kernels/multiply.hpp"

namespace moiety::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs its own copy

template <class Unpacker, int kCodeBits>
struct CodeBase {
  using Unpack = Unpacker;
  using Format = F32Weights<typename Unpack::Isa>;
  using Floats = typename Format::Register;
  static constexpr int kBits = kCodeBits;
  static constexpr float kFactor = 1;
  static constexpr int kGroups = 1;

  struct Group {
    Floats scale;
    Floats offset;
  };
  [[gnu::always_inline]] static Group group(const float* scale, const float* offset) {
    return {*scale - Floats{}, *offset - Floats{}};
  }
};

template <class Unpack, int kBits>
struct IntegerCode : CodeBase<Unpack, kBits> {
  using Floats = typename Unpack::Isa::Floats;

  [[gnu::always_inline]] static Floats load(const std::byte* from, const auto& group) {
    if constexpr (kBits == 4) {
      return Unpack::Isa::fma(__builtin_convertvector(Unpack::nibbles(from), Floats), group.scale, group.offset);
    } else {
      return Unpack::Isa::fma(__builtin_convertvector(Unpack::bytes(from), Floats), group.scale, group.offset);
    }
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
  [[gnu::always_inline]] static Floats load(const std::byte* from, const auto& group) {
    return unscaled(from) * group.scale;
  }
};

template <class Unpack, class Floats = typename Unpack::Isa::Floats>
struct Fp4Code : CodeBase<Unpack, 4> {
  [[gnu::always_inline]] static Floats load(const std::byte* from, const auto& group) {
    return Unpack::e2m1(from) * group.scale;
  }
};

constexpr int kQuantizedBlockDepth = kBlockBytes / sizeof(float);

// The scales, and the offsets that stand for the zero points, of the groups that some rows have in one block.
template <class Unpack, int kRows>
struct GroupTable {
  using Floats = typename Unpack::Isa::Floats;
  static constexpr int kStep = sizeof(Floats) / sizeof(float);
  static constexpr int kSize = kQuantizedBlockDepth / kGroupMultiple + kStep;

  // Entries 0 to `groups` of each row, of which the last is zero.
  [[gnu::noinline]] void fill(const QuantizedPanel& source, int first_row, int spacing, std::int64_t first_group,
                              int groups, float factor) {
    const QuantizedPanel panel = source;  // which the stores below cannot change
    for (int index = 0; index < kRows; ++index) {
      const std::int64_t row = panel.first_row + least(first_row + index * spacing, panel.codes.rows - 1);
      const std::int64_t scale_row = panel.block_rows == 1 ? row : row / panel.block_rows;
      for (int group = 0; group < groups; group += kStep) {
        Floats padded;
        const Floats scale = widen(panel.scale_dtype, read(panel.scales, scale_row, first_group + group, padded)) *
                             (panel.global_scale * factor);
        Floats zero = panel.default_zero - Floats{};
        if (panel.zeros.data != nullptr) {
          zero = __builtin_convertvector(Unpack::bytes(read(panel.zeros, row, first_group + group, padded)), Floats);
        }
        const Floats offset = -zero * scale;
        __builtin_memcpy(scales[index] + group, &scale, sizeof(scale));
        __builtin_memcpy(offsets[index] + group, &offset, sizeof(offset));
      }
      scales[index][groups] = offsets[index][groups] = 0;
    }
  }

  template <class Code>
  [[gnu::always_inline]] auto group(int index, int entry) const {
    return Code::group(scales[index] + entry, offsets[index] + entry);
  }

  alignas(Floats) float scales[kRows][kSize];
  alignas(Floats) float offsets[kRows][kSize];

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

// How the steps of one block of the depth fall into groups.
template <class Code>
struct Steps {
  static constexpr int kStep = Code::Format::kStep;
  static constexpr int kStepBytes = kStep * Code::kBits / 8;

  Steps(const QuantizedPanel& panel, std::int64_t begin) {
    const int depth = static_cast<int>(least<std::int64_t>(kQuantizedBlockDepth, panel.codes.depth - begin));
    first_group = begin / panel.group_size;
    groups = static_cast<int>((begin + depth - 1) / panel.group_size - first_group + 1);
    whole = depth / kStep;
    tail_bytes = (depth % kStep * Code::kBits + 7) / 8;
    run = static_cast<int>(panel.group_size * Code::kGroups / kStep);
    first_run = static_cast<int>(((first_group + Code::kGroups) * panel.group_size - begin) / kStep);
  }

  int all() const { return whole + (tail_bytes != 0 ? 1 : 0); }

  std::int64_t first_group;
  int groups;
  int whole;
  int tail_bytes;  // of a further step
  int run;         // the steps that share their groups
  int first_run;
};

// A tile's rows in one block of the depth.
template <class Code>
class CodeRows {
 public:
  CodeRows(const QuantizedPanel& panel, const Steps<Code>& steps, int first_row, int spacing, std::int64_t begin)
      : steps_(steps) {
    for (int index = 0; index < kTileRows; ++index) {
      const int row = least(first_row + index * spacing, panel.codes.rows - 1);
      rows_[index] = panel.codes.data + row * panel.codes.row_bytes + begin * Code::kBits / 8;
    }
    table_.fill(panel, first_row, spacing, steps.first_group, steps.groups, Code::kFactor);
  }

  // Calls visit(step, load) for each step, where load(row) gives that row's weights. Those past the depth are finite
  // if the scale is, and meet an operand's zeros.
  template <class Visit>
  [[gnu::always_inline]] void for_each_step(const Visit& visit) const {
    const TileRows rows{rows_[0], rows_[1], rows_[2], rows_[3]};
    const int whole = steps_.whole;
    std::int64_t step = 0;
    for (int entry = 0, end = steps_.first_run; step < whole; entry += Code::kGroups, end += steps_.run) {
      prefetch(rows, step * kStepBytes + kLongRow);
      const typename Code::Group groups[] = {group(0, entry), group(1, entry), group(2, entry), group(3, entry)};
      for (const int last = least(end, whole); step < last; ++step) {
        visit(
            step, [&](int row) __attribute__((always_inline)) {
              return Code::load(rows[row] + step * kStepBytes, groups[row]);
            });
      }
    }
    if (steps_.tail_bytes == 0) return;
    std::byte padded[kTileRows][kStepBytes] = {};
    for (int row = 0; row < kTileRows; ++row) {
      __builtin_memcpy(padded[row], rows[row] + step * kStepBytes, steps_.tail_bytes);
    }
    const int last = (steps_.groups - 1) / Code::kGroups * Code::kGroups;
    visit(
        step, [&](int row) __attribute__((always_inline)) { return Code::load(padded[row], group(row, last)); });
  }

 private:
  static constexpr int kStepBytes = Steps<Code>::kStepBytes;

  [[gnu::always_inline]] auto group(int row, int entry) const { return table_.template group<Code>(row, entry); }

  GroupTable<typename Code::Unpack, kTileRows> table_;
  TileRows rows_;
  const Steps<Code>& steps_;
};

// Decoding needs some of the registers that a full tile has.
template <class Code>
constexpr int kFewTokens = Code::Format::Isa::kTileTokens * 2 / 3;

template <class Code, int kTokens = kFewTokens<Code>>
void multiply_few(const QuantizedPanel& panel, const Inputs& inputs, Sums* sums) {
  using Format = typename Code::Format;
  if constexpr (kTokens > 1) {
    if (inputs.tokens < kTokens) return multiply_few<Code, kTokens - 1>(panel, inputs, sums);
  }
  // Each of a tile's rows comes from its own quarter of the panel, so that memory is read in four long runs.
  const int tiles = (panel.codes.rows + kTileRows - 1) / kTileRows;
  const Steps<Code> first_steps(panel, 0);
  for (int first = 0; first < tiles; ++first) {
    for (std::int64_t begin = 0; begin < panel.codes.depth; begin += kQuantizedBlockDepth) {
      const Steps<Code> steps = begin == 0 ? first_steps : Steps<Code>(panel, begin);
      const CodeRows<Code> rows(panel, steps, first, tiles, begin);
      const std::byte* starts[kTokens];
      for (int token = 0; token < kTokens; ++token) {
        starts[token] = inputs.operands[token] + begin * Format::kOperandSize;
      }
      Tile<Format, kTokens> tile;
      rows.for_each_step([&](std::int64_t step, const auto& load)
                             __attribute__((always_inline)) { tile.add(load, starts, step); });
      tile.finish(sums, first, tiles);
    }
  }
}

template <class Code>
void multiply_many(const QuantizedPanel& panel, const Inputs& inputs, Sums* sums) {
  using Format = typename Code::Format;
  using Register = typename Format::Register;
  // A cache line more than a block, so that the rows do not crowd into the same sets.
  Register weights[kTileRows][(kQuantizedBlockDepth * Format::kOperandSize + kCacheLine) / sizeof(Register)];
  const int passes = (inputs.tokens + Format::Isa::kTileTokens - 1) / Format::Isa::kTileTokens;
  for (std::int64_t begin = 0; begin < panel.codes.depth; begin += kQuantizedBlockDepth) {
    const Steps<Code> steps(panel, begin);
    for (int first_row = 0; first_row < panel.codes.rows; first_row += kTileRows) {
      const CodeRows<Code> rows(panel, steps, first_row, 1, begin);
      rows.for_each_step([&](std::int64_t step, const auto& load) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int row = 0; row < kTileRows; ++row) weights[row][step] = load(row);
      });
      const Block block{.panel = {reinterpret_cast<const std::byte*>(weights), sizeof(weights[0]),
                                  steps.all() * Format::kStep, kTileRows},
                        .end_row = 1,
                        .spacing = 1,
                        .operand_offset = begin * Format::kOperandSize,
                        .first_column = first_row};
      for (int pass = 0, first = 0; pass < passes; ++pass) {
        const int count = (inputs.tokens - first) / (passes - pass);
        multiply_tile<Format>(block, inputs.operands + first, count, sums + first);
        first += count;
      }
    }
  }
}

template <class Code>
void multiply_codes(const QuantizedPanel& panel, const Inputs& inputs, Sums* sums) {
  if (inputs.tokens <= kFewTokens<Code>) return multiply_few<Code>(panel, inputs, sums);
  multiply_many<Code>(panel, inputs, sums);
}

// With operands of f32.
template <class Unpack, class Int4 = IntegerCode<Unpack, 4>, class Fp4 = Fp4Code<Unpack>>
void multiply_quantized(const QuantizedPanel& panel, const Inputs& inputs, Sums* sums) {
  const auto multiply = panel.format == WeightFormat::kInt4   ? multiply_codes<Int4>
                        : panel.format == WeightFormat::kInt8 ? multiply_codes<IntegerCode<Unpack, 8>>
                        : panel.format == WeightFormat::kFp8  ? multiply_codes<Fp8Code<Unpack>>
                                                              : multiply_codes<Fp4>;
  multiply(panel, inputs, sums);
}

template <class Format, class... Unpacking>
constexpr Multiplier kMultiplier{Format::kOperandSize, Format::pack, multiply<Format>, multiply<Format>,
                                 multiply_quantized<Unpacking...>};

}  // namespace
}  // namespace moiety::cpu
