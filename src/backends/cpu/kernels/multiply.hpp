// The matrix product, for any instruction set and weight format.
//
// Vectors run along the depth, so weights are read as they lie and one token fills a vector as well as many do. Every
// output has an accumulator of its own, summed across at fixed depths: a tile's shape cannot change a bit.
//
// An `Isa` has:
//   Floats, Ints                   its vectors
//   kTileTokens                    how many tokens' accumulators fit in its registers
//   fma(a, b, c)
//   totals(a, b, c, d)             the sum across each vector, all four in the same order
//   copy_padded(to, from, bytes)   copies less than a vector, and fills the vector with zeros
// A `Format` says how weights reach registers:
//   Isa, Register
//   kStep, kStepBytes              weights in a Register, and their bytes in memory
//   kOperandSize, pack             as in Multiplier
//   load(weights)
//   accumulate(weights, operand, sums)
#pragma once

#include "backends/cpu/kernels/prefetch.hpp"

namespace moiety::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs its own copy

using Quad = float __attribute__((vector_size(16)));

// Of each operand at a time, so that a tile's operands stay in L1 while the panel streams by.
constexpr int kBlockBytes = 4096;

template <class T>
T least(T first, T second) {
  return first < second ? first : second;
}

template <class Vector>
[[gnu::always_inline]] inline Vector load_vector(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof(vector));
  return vector;
}

// The base of formats whose weights are widened to f32 in registers.
template <class InstructionSet, int kWeightSize>
struct Widened {
  using Isa = InstructionSet;
  using Register = typename Isa::Floats;
  static constexpr int kStep = sizeof(Register) / sizeof(float);
  static constexpr int kStepBytes = kStep * kWeightSize;
  static constexpr int kOperandSize = sizeof(float);

  static void pack(const Sums& values, std::byte* operand) { __builtin_memcpy(operand, &values, sizeof(values)); }
  static Register accumulate(Register weights, Register operand, Register sums) {
    return Isa::fma(weights, operand, sums);
  }
};

template <class Isa>
struct F32Weights : Widened<Isa, 4> {
  static typename Isa::Floats load(const std::byte* weights) { return load_vector<typename Isa::Floats>(weights); }
};

// The part of a panel that one block of the depth covers.
struct Block {
  Panel panel;
  int first_row;  // tiles start at every kTileRows-th row from here
  int end_row;
  int spacing;  // between the rows of a tile
  std::int64_t operand_offset;
  TilePrefetch prefetch;
  int first_column = 0;  // of the sums, for the panel's row 0
};

using TileRows = const std::byte* [kTileRows];

template <class Format, int kTokens>
class Tile {
 public:
  using Isa = typename Format::Isa;
  using Register = typename Format::Register;

  static void multiply(const Block& block, const std::byte* const* operands, Sums* sums) {
    const Panel& panel = block.panel;
    const std::int64_t steps = panel.depth / Format::kStep;
    const int tail_bytes = static_cast<int>(panel.depth % Format::kStep) * Format::kStepBytes / Format::kStep;
    const std::byte* tokens[kTokens];
    for (int token = 0; token < kTokens; ++token) tokens[token] = operands[token] + block.operand_offset;
    Register padded[kTileRows] = {};

    for (int first = block.first_row; first < block.end_row; first += kTileRows) {
      TileRows rows;
      TileRows tails;
#pragma GCC unroll 4
      for (int row = 0; row < kTileRows; ++row) {
        rows[row] = panel.data + least(first + row * block.spacing, panel.rows - 1) * panel.row_bytes;
        tails[row] = reinterpret_cast<const std::byte*>(&padded[row]);
        if (tail_bytes != 0) Isa::copy_padded(&padded[row], rows[row] + steps * Format::kStepBytes, tail_bytes);
      }

      Tile tile;
      std::int64_t step = 0;
      TilePrefetch prefetch = block.prefetch;
      prefetch.fetch(rows[0]);
      for (; step + kLineSteps <= steps; step += kLineSteps) {
        prefetch.fetch(rows[0]);
#pragma GCC unroll 8
        for (int i = 0; i < kLineSteps; ++i) tile.add(rows, step + i, tokens, step + i);
      }
      for (; step < steps; ++step) tile.add(rows, step, tokens, step);
      if (tail_bytes != 0) tile.add(tails, 0, tokens, steps);
      tile.finish(sums, block.first_column + first, block.spacing);
    }
  }

  // One step of the depth. load(row) gives that row's weights.
  template <class Load>
  [[gnu::always_inline]] void add(const Load& load, const std::byte* const* tokens, std::int64_t token_step) {
    Register operands[kTokens];
#pragma GCC unroll 8
    for (int token = 0; token < kTokens; ++token) {
      operands[token] = load_vector<Register>(tokens[token] + token_step * sizeof(Register));
    }
#pragma GCC unroll 4
    for (int row = 0; row < kTileRows; ++row) {
      const Register weights = load(row);
#pragma GCC unroll 8
      for (int token = 0; token < kTokens; ++token) {
        sums_[token][row] = Format::accumulate(weights, operands[token], sums_[token][row]);
      }
    }
  }

  [[gnu::always_inline]] void finish(Sums* sums, int column, int spacing) const {
#pragma GCC unroll 8
    for (int token = 0; token < kTokens; ++token) {
      Quad totals = Isa::totals(sums_[token][0], sums_[token][1], sums_[token][2], sums_[token][3]);
      float* values = sums[token].values + column;
      if (spacing == 1) {
        totals += load_vector<Quad>(values);
        __builtin_memcpy(values, &totals, sizeof(totals));
      } else {
        for (int row = 0; row < kTileRows; ++row) values[row * spacing] += totals[row];
      }
    }
  }

 private:
  static constexpr int kLineSteps = kCacheLine / Format::kStepBytes;

  [[gnu::always_inline]] void add(const TileRows& rows, std::int64_t row_step, const std::byte* const* tokens,
                                  std::int64_t token_step) {
    add([&](int row) { return Format::load(rows[row] + row_step * Format::kStepBytes); }, tokens, token_step);
  }

  typename Isa::Floats sums_[kTokens][kTileRows] = {};
};

template <class Format, int kTokens = Format::Isa::kTileTokens>
void multiply_tile(const Block& block, const std::byte* const* operands, int tokens, Sums* sums) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) return multiply_tile<Format, kTokens - 1>(block, operands, tokens, sums);
  }
  Tile<Format, kTokens>::multiply(block, operands, sums);
}

template <class Format>
void multiply(const Panel& panel, const Inputs& inputs, Sums* sums) {
  const int tokens = inputs.tokens;
  constexpr std::int64_t kBlockDepth = kBlockBytes / Format::kOperandSize;
  constexpr int kLead = 4096;  // bytes of one run, beyond the tile
  const auto bytes_of = [](std::int64_t depth) { return depth * Format::kStepBytes / Format::kStep; };
  const int passes = (tokens + Format::Isa::kTileTokens - 1) / Format::Isa::kTileTokens;
  const int share = (kCacheLine + passes - 1) / passes;
  const int tiles = (panel.rows + kTileRows - 1) / kTileRows;
  // With few tokens the time goes to memory, so each tile is read to its end. For four long runs, each of its rows
  // comes from its own quarter of the panel. With many tokens, the whole panel meets the operands that are in L1.
  const bool streams = passes <= 2 && bytes_of(panel.depth) >= kLongRow;
  const bool one_run = reads_in_one_run(panel, bytes_of(panel.depth)) && (streams || panel.depth <= kBlockDepth);
  const int tiles_at_once = streams ? 1 : tiles;
  const int spacing = streams && !one_run ? tiles : 1;

  // The passes over a block share the prefetch of the next, which after the last is in the next rows.
  const auto prefetch_for = [&](int tile, std::int64_t begin, std::int64_t depth) {
    const bool is_last = tile + tiles_at_once >= tiles;
    const bool ends_matrix = is_last && panel.rows < kPanelWidth;  // as in most adapters' A
    if (one_run) {
      const std::int64_t ahead = streams ? kTileRows * panel.row_bytes + kLead : kPanelWidth * panel.row_bytes;
      return TilePrefetch::in_one_run(ends_matrix ? kLead : ahead, bytes_of(begin), share);
    }
    const int rows = !is_last ? 1 : ends_matrix ? 0 : kPanelWidth - tile;
    const std::int64_t ahead = begin + depth < panel.depth ? bytes_of(depth) : rows * panel.row_bytes - bytes_of(begin);
    return TilePrefetch::by_rows(ahead, spacing * panel.row_bytes, share);
  };

  for (int tile = 0; tile < tiles; tile += tiles_at_once) {
    const int first_row = one_run ? tile * kTileRows : tile;
    for (std::int64_t begin = 0; begin < panel.depth; begin += kBlockDepth) {
      const std::int64_t depth = least(kBlockDepth, panel.depth - begin);
      Block block{.panel = {panel.data + bytes_of(begin), panel.row_bytes, depth, panel.rows},
                  .first_row = first_row,
                  .end_row = streams ? first_row + 1 : panel.rows,
                  .spacing = spacing,
                  .operand_offset = begin * Format::kOperandSize,
                  .prefetch = prefetch_for(tile, begin, depth)};
      for (int pass = 0, first = 0; pass < passes; ++pass) {
        const int count = (tokens - first) / (passes - pass);
        multiply_tile<Format>(block, inputs.operands + first, count, sums + first);
        first += count;
        block.prefetch.skip(bytes_of(depth) / passes);
      }
    }
  }
}

}  // namespace
}  // namespace moiety::cpu
