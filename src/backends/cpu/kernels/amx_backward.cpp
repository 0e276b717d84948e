// The product with a transposed matrix in bf16 with AMX (see transposed.hpp).
//
// Tokens are the left side, and a staged strip is the right side as it lies. The tile registers hold:
//   0, 1   the sums of 16 tokens with the strip's halves
//   2, 3   those of 16 more
//   4, 5   the tokens' operands
//   6, 7   the halves
#include "backends/cpu/kernels/amx_instructions.hpp"
#include "backends/cpu/kernels/avx512_transposed.hpp"

namespace moiety::cpu {
namespace {

constexpr int kTileHeight = 16;
constexpr int kPassTokens = 2 * kTileHeight;
constexpr int kStepRows = 32;

// A tile's rows must be evenly spaced, and operands lie anywhere.
using GatheredOperands = __m512i[kStagedRows / kStepRows][kPassTokens];

template <bool kBothTiles>
[[gnu::always_inline]] inline void multiply_strip(const GatheredOperands& operands, const std::byte* weights, int steps,
                                                  float* sums, std::int64_t pitch, BlockPrefetch& next) {
  float* later = sums + kTileHeight * pitch / sizeof(float);
  amx::load<0>(sums, pitch);
  amx::load<1>(sums + PairStrips::kLanes, pitch);
  if constexpr (kBothTiles) amx::load<2>(later, pitch);
  if constexpr (kBothTiles) amx::load<3>(later + PairStrips::kLanes, pitch);
  for (int step = 0; step < steps; ++step, weights += kTileHeight * PairStrips::kRowBytes) {
    amx::load<4>(operands[step], sizeof(__m512i));
    amx::load<6>(weights, PairStrips::kRowBytes);
    amx::multiply_add<0, 4, 6>();
    amx::load<7>(weights + sizeof(__m512i), PairStrips::kRowBytes);
    amx::multiply_add<1, 4, 7>();
    if constexpr (kBothTiles) {
      amx::load<5>(operands[step] + kTileHeight, sizeof(__m512i));
      amx::multiply_add<2, 5, 6>();
      amx::multiply_add<3, 5, 7>();
    }
    next.step();
  }
  amx::store<0>(sums, pitch);
  amx::store<1>(sums + PairStrips::kLanes, pitch);
  if constexpr (kBothTiles) amx::store<2>(later, pitch);
  if constexpr (kBothTiles) amx::store<3>(later + PairStrips::kLanes, pitch);
}

void multiply_pass(const PairStrips& strips, const Inputs& inputs, BlockSums* sums, BlockPrefetch& next) {
  const int steps = strips.rows / kStepRows;
  const bool both_tiles = inputs.tokens > kTileHeight;
  const int height = both_tiles ? kPassTokens : kTileHeight;
  GatheredOperands operands;
  for (int token = 0; token < height; ++token) {
    const std::byte* from = inputs.operands[least(token, inputs.tokens - 1)];
    for (int step = 0; step < steps; ++step) operands[step][token] = _mm512_load_si512(from + step * sizeof(__m512i));
  }
  for (int strip = 0; strip < strips.count; ++strip) {
    const auto multiply = [&](float* to, std::int64_t pitch) __attribute__((always_inline)) {
      both_tiles ? multiply_strip<true>(operands, strips.at(strip), steps, to, pitch, next)
                 : multiply_strip<false>(operands, strips.at(strip), steps, to, pitch, next);
    };
    if (inputs.tokens == height) {
      multiply(sums->panels[strip].values, sizeof(BlockSums));
      continue;
    }
    // The sums after the last token's belong to others.
    Sums own[kPassTokens];
    for (int token = 0; token < height; ++token) own[token] = sums[least(token, inputs.tokens - 1)].panels[strip];
    multiply(own->values, sizeof(Sums));
    for (int token = 0; token < inputs.tokens; ++token) sums[token].panels[strip] = own[token];
  }
}

void multiply_by_tiles(const Staged& block, const Inputs& inputs, BlockSums* sums, const ByteRows& next) {
  amx::Shapes shapes;
  for (int tile = 0; tile < 8; ++tile) {
    shapes.rows[tile] = kTileHeight;
    shapes.row_bytes[tile] = sizeof(__m512i);
  }
  amx::configure(shapes);
  const PairStrips strips(block);
  const int passes = (inputs.tokens + kPassTokens - 1) / kPassTokens;
  BlockPrefetch prefetch(next, passes * strips.count * (strips.rows / kStepRows));
  for (int first = 0; first < inputs.tokens; first += kPassTokens) {
    multiply_pass(strips, {inputs.operands + first, least(kPassTokens, inputs.tokens - first)}, sums + first, prefetch);
  }
}

}  // namespace

constinit const decltype(TransposedMultiplier::multiply) kAmxStagedProduct = multiply_by_tiles;

}  // namespace moiety::cpu
