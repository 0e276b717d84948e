// The expand of processors with AMX. Their vectors multiply pairs of bf16 more slowly than twice as many f32.
#pragma once

#include "backends/cpu/kernels/avx512.hpp"

namespace moiety::cpu {
namespace {  // NOLINT(google-build-namespaces): see kernels.hpp

inline void expand_widened(const Panel& panel, const Inputs& inputs, Sums* sums) {
  constexpr int kRanks = 2 * kExpandPairs;
  const int tokens = inputs.tokens;
  for (std::int64_t begin = 0; begin < 2 * panel.depth; begin += kExpandBytes) {
    alignas(kCacheLine) float shrunk[kMostTokens][kRanks];
    for (int token = 0; token < tokens; ++token) {
      _mm512_store_ps(shrunk[token], Bf16Weights::load(inputs.operands[token] + begin));
    }
    for (int first = 0; first < panel.rows; first += 16) {
      __m512i pairs[kExpandPairs];
      transpose_rows(panel, first, begin, pairs);
      Avx512::Floats weights[kRanks];
#pragma GCC unroll 8
      for (int i = 0; i < kExpandPairs; ++i) {
        weights[2 * i] = Avx512::Floats(Avx512::Ints(pairs[i]) << 16);
        weights[2 * i + 1] = Avx512::Floats(Avx512::Ints(pairs[i]) & 0xFFFF0000);
      }
      for (int token = 0; token < tokens; ++token) {
        Avx512::Floats halves[2] = {};
#pragma GCC unroll 16
        for (int rank = 0; rank < kRanks; ++rank) {
          halves[rank % 2] = Avx512::fma(weights[rank], shrunk[token][rank] - Avx512::Floats{}, halves[rank % 2]);
        }
        add_to(sums[token].values + first, halves[0] + halves[1]);
      }
    }
  }
}

}  // namespace
}  // namespace moiety::cpu
