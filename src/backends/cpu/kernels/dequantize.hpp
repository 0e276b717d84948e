// Quantised weights in the product of multiply.hpp.
//
// Codes become weights in registers, and are then summed exactly as plain weights are. A few tokens take them straight
// from there. Many would pay for that again in each pass, so the first pass leaves its four rows in L1 for the
// others. The weights and the order of the sums are the same both ways, and so are the bits.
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
//   kOffsets                what it wants its offsets to be
//   kGroups                 how many groups one step may span
//   group(scale, offset)    a Group: what `load` needs of those entries of a Span
//   load(from, group)
#pragma once

#include "backends/cpu/kernels/multiply.hpp"

namespace moiety::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs its own copy

enum class Offsets {
  kScaled,    // -zero * scale
  kUnscaled,  // -zero
  kUnread,    // anything
};

template <class Unpacker, int kCodeBits>
struct CodeBase {
  using Unpack = Unpacker;
  using Format = F32Weights<typename Unpack::Isa>;
  using Floats = typename Format::Register;
  static constexpr int kBits = kCodeBits;
  static constexpr float kFactor = 1;
  static constexpr Offsets kOffsets = Offsets::kScaled;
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

// Widens scales, and the offsets that stand for the zero points, a vector at a time.
template <class Unpack, Offsets kOffsets>
class GroupReader {
 public:
  using Floats = typename Unpack::Isa::Floats;
  static constexpr int kStep = sizeof(Floats) / sizeof(float);

  // `count` entries of each of `rows` rows, from `first_group` on, to places `pitch` apart.
  [[gnu::noinline]] static void read(const QuantizedPanel& panel, int rows, std::int64_t first_group, int count,
                                     int pitch, float factor, float* scales, float* offsets) {
    factor *= panel.global_scale;
    const float default_zero = panel.default_zero;
    const bool has_zeros = panel.zeros.data != nullptr;
    const DType dtype = panel.scale_dtype;
    const std::int64_t next_panel = panel.block_rows > 1 ? 0 : kPanelWidth * panel.scales.row_bytes;
    for (int row = 0; row < rows; ++row) {
      const std::int64_t own_row = panel.first_row + row;
      const Entries own_scales(panel.scales, panel.block_rows > 1 ? own_row / panel.block_rows : own_row, first_group);
      const Entries own_zeros = has_zeros ? Entries(panel.zeros, own_row, first_group) : own_scales;
      int entry = 0;
      if constexpr (kOffsets == Offsets::kUnread) {
        entry = read_scales(dtype, own_scales, count, factor, next_panel, scales + row * pitch);
      }
      for (; entry < count; entry += kStep) {
        Floats padded;
        prefetch(own_scales.first + entry * own_scales.size, next_panel);
        const Floats scale = widen(dtype, own_scales.at(entry, padded)) * factor;
        const Floats zero = has_zeros ? __builtin_convertvector(Unpack::bytes(own_zeros.at(entry, padded)), Floats)
                                      : default_zero - Floats{};
        const Floats offset = kOffsets == Offsets::kScaled ? -zero * scale : -zero;
        __builtin_memcpy(scales + row * pitch + entry, &scale, sizeof(scale));
        __builtin_memcpy(offsets + row * pitch + entry, &offset, sizeof(offset));
      }
    }
  }

 private:
  struct Entries {
    Entries(const GroupRows& rows, std::int64_t row, std::int64_t group)
        : first(rows.data + row * rows.row_bytes + group * rows.entry_bytes), end(rows.end), size(rows.entry_bytes) {}

    // A vector of them. Those past the row's end mean nothing.
    const std::byte* at(int entry, Floats& padded) const {
      const std::byte* from = first + entry * size;
      if (end - from >= kStep * size) [[likely]]
        return from;
      padded = Floats{};
      __builtin_memcpy(&padded, from, end - from);
      return reinterpret_cast<const std::byte*>(&padded);
    }

    const std::byte* first;
    const std::byte* end;
    std::int64_t size;
  };

  // With small groups the loop above would take a sixth of one token's time. This one tests nothing, and leaves the
  // last few entries to it. It returns how many it has done.
  static int read_scales(DType dtype, const Entries& entries, int count, float factor, std::int64_t ahead, float* to) {
    constexpr int kRun = 4 * kStep;
    const int whole = count / kRun * kRun;
    const auto read_as = [&](DType known) __attribute__((always_inline)) {
      for (int first = 0; first < whole; first += kRun) {
        const std::byte* from = entries.first + first * entries.size;
        prefetch(from, ahead);
#pragma GCC unroll 4
        for (int entry = 0; entry < kRun; entry += kStep) {
          const Floats scale = widen(known, from + entry * entries.size) * factor;
          __builtin_memcpy(to + first + entry, &scale, sizeof(scale));
        }
      }
      return whole;
    };
    if (dtype == DType::kBF16) return read_as(DType::kBF16);
    if (dtype == DType::kF16) return read_as(DType::kF16);
    if (dtype == DType::kF8E4M3) return read_as(DType::kF8E4M3);
    return dtype == DType::kF8E8M0 ? read_as(DType::kF8E8M0) : 0;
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

// The part of a panel's depth that holds up to kGroups groups: as a rule, all of it. It is whole blocks.
template <class Code>
class Span {
 public:
  static constexpr int kGroups = 128;
  static constexpr int kStep = Code::Format::kStep;
  static constexpr int kStepBytes = kStep * Code::kBits / 8;
  static constexpr int kBlockSteps = kQuantizedBlockDepth / kStep;
  static_assert(kGroups * kGroupMultiple % kQuantizedBlockDepth == 0);

  explicit Span(const QuantizedPanel& panel)
      : panel(panel),
        run(static_cast<int>(panel.group_size * Code::kGroups / kStep)),
        one_run(reads_in_one_run(panel.codes, (panel.codes.depth * Code::kBits + 7) / 8)) {}

  // Becomes the span that starts at input `first`, unless that is the panel's end.
  bool start_at(std::int64_t first) {
    if (first == panel.codes.depth) return false;
    begin = first;
    end = least(first + kGroups * panel.group_size, panel.codes.depth);
    whole_steps = static_cast<int>((end - begin) / kStep);
    tail_bytes = static_cast<int>((end - begin) % kStep * Code::kBits + 7) / 8;
    steps = whole_steps + (tail_bytes != 0 ? 1 : 0);
    read_groups(begin / panel.group_size, static_cast<int>((end - begin + panel.group_size - 1) / panel.group_size));
    return true;
  }

  const std::byte* codes(int row) const {
    return panel.codes.data + row * panel.codes.row_bytes + begin * Code::kBits / 8;
  }
  // Where it starts in the first operands.
  template <int kTokens>
  void find_operands(const Inputs& inputs, const std::byte* (&starts)[kTokens]) const {
    for (int token = 0; token < kTokens; ++token)
      starts[token] = inputs.operands[token] + begin * Code::Format::kOperandSize;
  }
  // Of one of the runs of steps that share their groups. The next row's is `pitch` further.
  const float* entry(int row, int run_index) const { return table_ + row * pitch + run_index * Code::kGroups; }
  static const float* offset_of(const float* entry) { return entry + kEntries; }
  [[gnu::always_inline]] static auto group(const float* entry) { return Code::group(entry, offset_of(entry)); }
  [[gnu::always_inline]] auto group(int row, int run_index) const { return group(entry(row, run_index)); }

  // Calls visit(step, load) for each step of a block, where load(i) gives the weights of row first_row + i * spacing.
  // Those past the depth are finite if the scale is, and meet an operand's zeros.
  template <class Visit>
  [[gnu::always_inline]] void for_each_step(int first_row, int spacing, int first_step, const Visit& visit) const {
    int at[kTileRows];
    TileRows rows;
#pragma GCC unroll 4
    for (int i = 0; i < kTileRows; ++i) rows[i] = codes(at[i] = least(first_row + i * spacing, panel.codes.rows - 1));
    const int last = least(first_step + kBlockSteps, whole_steps);
    TilePrefetch prefetch = prefetch_of_next_panel(spacing);
    prefetch.skip(first_step * kStepBytes);
    std::int64_t step = first_step;
    for (int index = first_step / run; step < last; ++index) {
      const typename Code::Group groups[] = {group(at[0], index), group(at[1], index), group(at[2], index),
                                             group(at[3], index)};
      for (const int run_end = least((index + 1) * run, last); step < run_end; ++step) {
        if (step * kStepBytes % kCacheLine == 0) prefetch.fetch(rows[0]);
        visit(
            step, [&](int i)
                      __attribute__((always_inline)) { return Code::load(rows[i] + step * kStepBytes, groups[i]); });
      }
    }
    if (tail_bytes == 0 || last == first_step + kBlockSteps) return;
    std::byte padded[kTileRows][kStepBytes] = {};
    for (int i = 0; i < kTileRows; ++i) __builtin_memcpy(padded[i], rows[i] + step * kStepBytes, tail_bytes);
    visit(
        step, [&](int i) __attribute__((always_inline)) { return Code::load(padded[i], group(at[i], last / run)); });
  }

  TilePrefetch prefetch_of_next_panel(int spacing) const {
    const std::int64_t ahead = kPanelWidth * panel.codes.row_bytes;
    return one_run ? TilePrefetch::in_one_run(ahead, begin * Code::kBits / 8, kCacheLine)
                   : TilePrefetch::by_rows(ahead, spacing * panel.codes.row_bytes, kCacheLine);
  }

  const QuantizedPanel& panel;
  const int run;  // the steps that share their groups
  const bool one_run;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  int whole_steps = 0;
  int tail_bytes = 0;  // of a further step
  int steps = 0;
  int pitch = 0;

 private:
  using Reader = GroupReader<typename Code::Unpack, Code::kOffsets>;
  static constexpr int kEntries = kPanelWidth * kGroups + Reader::kStep;

  void read_groups(std::int64_t first_group, int groups) {
    const auto is_dense = [&](const GroupRows& rows) { return rows.row_bytes == groups * rows.entry_bytes; };
    const bool one_scale_row = panel.block_rows % kPanelWidth == 0 && panel.zeros.data == nullptr;
    const int rows = one_scale_row ? 1 : panel.codes.rows;
    float* offsets = table_ + kEntries;
    const bool odd = groups % Code::kGroups != 0;
    pitch = one_scale_row ? 0 : groups + int{odd};
    if (panel.block_rows == 1 && is_dense(panel.scales) && is_dense(panel.zeros) && !odd) {
      return Reader::read(panel, 1, first_group, rows * groups, 0, Code::kFactor, table_, offsets);
    }
    Reader::read(panel, rows, first_group, groups, pitch, Code::kFactor, table_, offsets);
    for (int row = 0; odd && row < rows; ++row) table_[row * pitch + groups] = offsets[row * pitch + groups] = 0;
  }

  alignas(kCacheLine) float table_[2 * kEntries];  // the scales, then the offsets
};

// Decoding needs some of the registers that a full tile has.
template <class Code>
constexpr int kFewTokens = Code::Format::Isa::kTileTokens * 2 / 3;

template <class Code, int kTokens = kFewTokens<Code>>
void multiply_few(const Span<Code>& span, const Inputs& inputs, Sums* sums) {
  using Format = typename Code::Format;
  if constexpr (kTokens > 1) {
    if (inputs.tokens < kTokens) return multiply_few<Code, kTokens - 1>(span, inputs, sums);
  }
  const std::byte* starts[kTokens];
  span.find_operands(inputs, starts);
  // For four long runs, each of a tile's rows comes from its own quarter of the panel.
  const int tiles = (span.panel.codes.rows + kTileRows - 1) / kTileRows;
  const int spacing = span.one_run ? 1 : tiles;
  for (int index = 0; index < tiles; ++index) {
    const int first_row = span.one_run ? index * kTileRows : index;
    for (int first_step = 0; first_step < span.steps; first_step += span.kBlockSteps) {
      Tile<Format, kTokens> tile;
      span.for_each_step(
          first_row, spacing, first_step, [&](std::int64_t step, const auto& load) __attribute__((always_inline)) {
            tile.add(load, starts, step);
          });
      tile.finish(sums, first_row, spacing);
    }
  }
}

template <class Code>
void multiply_many(const Span<Code>& span, const Inputs& inputs, Sums* sums) {
  using Format = typename Code::Format;
  using Register = typename Format::Register;
  // A cache line more than a block, so that the rows do not crowd into the same sets.
  Register weights[kTileRows][Span<Code>::kBlockSteps + kCacheLine / sizeof(Register)];
  constexpr int kFew = kFewTokens<Code>;
  const std::byte* starts[kFew];
  span.find_operands(inputs, starts);
  const int passes = (inputs.tokens - kFew + Format::Isa::kTileTokens - 1) / Format::Isa::kTileTokens;
  for (int first_step = 0; first_step < span.steps; first_step += span.kBlockSteps) {
    const int depth = least(span.steps - first_step, Span<Code>::kBlockSteps) * Format::kStep;
    for (int first_row = 0; first_row < span.panel.codes.rows; first_row += kTileRows) {
      Tile<Format, kFew> tile;
      span.for_each_step(
          first_row, 1, first_step, [&](std::int64_t step, const auto& load) __attribute__((always_inline)) {
            const auto load_and_keep = [&](int row) __attribute__((always_inline)) {
              return weights[row][step - first_step] = load(row);
            };
            tile.add(load_and_keep, starts, step);
          });
      tile.finish(sums, first_row, 1);
      const Block block{.panel = {reinterpret_cast<const std::byte*>(weights), sizeof(weights[0]), depth, kTileRows},
                        .end_row = 1,
                        .spacing = 1,
                        .operand_offset = (span.begin + first_step * Format::kStep) * Format::kOperandSize,
                        .first_column = first_row};
      for (int pass = 0, first = kFew; pass < passes; ++pass) {
        const int count = (inputs.tokens - first) / (passes - pass);
        multiply_tile<Format>(block, inputs.operands + first, count, sums + first);
        first += count;
      }
    }
  }
}

template <class Code>
void multiply_codes(const QuantizedPanel& panel, const Inputs& inputs, Sums* sums) {
  for (Span<Code> span(panel); span.start_at(span.end);) {
    (inputs.tokens <= kFewTokens<Code> ? multiply_few<Code> : multiply_many<Code>)(span, inputs, sums);
  }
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
