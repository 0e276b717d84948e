// Four-bit weights times a few tokens, with AVX-512 BF16.
//
// So few tokens spend their time in decoding. This loads a cache line of each row at a time, and shares the work of
// spreading its codes among its four steps. Each sum has the same terms in the same order as in multiply_codes, and so
// the same bits.
#pragma once

#include "backends/cpu/kernels/avx512.hpp"

namespace moiety::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs its own copy

constexpr int kStepsOfLine = 4;
constexpr int kLineDepth = kStepsOfLine * Bf16Pairs::kStep;

// Int4 without zero points, whose tables need no offsets.
struct SymmetricTable : RoundedTable<WeightFormat::kInt4, Order::kNatural> {
  static constexpr Offsets kOffsets = Offsets::kUnread;

  struct Table {
    [[gnu::always_inline]] static Floats group(const float* scale, const float* /*offset*/) {
      return Floats{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7} * *scale;
    }
  };
  [[gnu::always_inline]] static Group group(const float* scale, const float* offset) {
    return Group(_mm512_cvtne2ps_pbh(Table::group(scale, offset), Table::group(scale, offset)));
  }
};

// kRun steps of a line share a group.
template <class Code, int kRun, int kTokens>
class LineProduct {
 public:
  [[gnu::noinline]] static void multiply(const Span<Code>& span, const Inputs& inputs, Sums* sums) {
    const std::byte* starts[kTokens];
    span.find_operands(inputs, starts);
    const int tiles = (span.panel.codes.rows + kTileRows - 1) / kTileRows;
    const int spacing = span.one_run ? 1 : tiles;
    // A span prefetches the next panel's scales in a burst, which stalls unless they are already near.
    const GroupRows& scales = span.panel.scales;
    std::int64_t scales_ahead = (span.panel.first_row + 2 * kPanelWidth) * scales.row_bytes;
    const std::int64_t scales_share = kTileRows * kStepsOfLine * scales.entry_bytes / span.run;
    for (int index = 0; index < tiles; ++index) {
      const int first_row = span.one_run ? index * kTileRows : index;
      TileRows rows;
      const float* entries[kTileRows];
#pragma GCC unroll 4
      for (int i = 0; i < kTileRows; ++i) {
        const int row = least(first_row + i * spacing, span.panel.codes.rows - 1);
        rows[i] = span.codes(row);
        entries[i] = span.entry(row, 0);
      }
      TilePrefetch next_codes = prefetch_for(span, spacing);
      std::int64_t group = 0;
      int group_end = span.run;
      for (std::int64_t step = 0; step < span.steps;) {
        Tile<Bf16Pairs, kTokens> tile;
        for (const auto last = least<std::int64_t>(step + span.kBlockSteps, span.steps); step < last;) {
          next_codes.fetch(rows[0]);
          prefetch(scales.data, scales_ahead);
          scales_ahead += scales_share;
          add_line(rows, entries, starts, step, group, tile);
          step += kStepsOfLine;
          if constexpr (kRun < kStepsOfLine) {
            group += kStepsOfLine / kRun;
          } else if (step == group_end) {
            ++group;
            group_end += span.run;
          }
        }
        tile.finish(sums, first_row, spacing);
      }
    }
  }

 private:
  using Table = typename Code::Table;

  // One run goes to the first cache, where a whole panel would not last until it is read.
  static TilePrefetch prefetch_for(const Span<Code>& span, int spacing) {
    constexpr int kLead = 4096;  // bytes beyond the tile
    const Panel& codes = span.panel.codes;
    if (!span.one_run || span.end - span.begin < codes.depth) return span.prefetch_of_next_panel(spacing);
    return TilePrefetch::in_one_run(kTileRows * codes.row_bytes + kLead, 0, kCacheLine);
  }

  // The table of a group, or with kRun of 1 those of two groups side by side.
  [[gnu::always_inline]] static __m512i table_at(const float* entry) {
    const auto weights = [](const float* own) { return Table::group(own, Span<Code>::offset_of(own)); };
    return __m512i(_mm512_cvtne2ps_pbh(weights(kRun == 1 ? entry + 1 : entry), weights(entry)));
  }

  [[gnu::always_inline]] static void add_line(const TileRows& rows, const float* const (&entries)[kTileRows],
                                              const std::byte* const (&starts)[kTokens], std::int64_t step,
                                              std::int64_t group, Tile<Bf16Pairs, kTokens>& tile) {
    // After this each 32-bit lane has its byte of each step.
    const __m512i by_lane = lanes<std::uint8_t>([](int byte) { return byte % 4 * 16 + byte / 4; });
    // And after this each 16-bit lane has its codes of two steps, one at the bottom of each byte.
    const __m512i bits =
        lanes<std::uint8_t>([](int byte) { return byte / 4 % 2 * 32 + byte % 2 * 8 + byte / 2 % 2 * 4; });
    __m512i lines[kTileRows];
    __m512i tables[kTileRows];
    __m512i codes[kTileRows];
#pragma GCC unroll 4
    for (int i = 0; i < kStepsOfLine; ++i) {
      const auto load = [&](int row) __attribute__((always_inline)) {
        const std::byte* line = rows[row] + step * Span<Code>::kStepBytes;
        if (i == 0) lines[row] = _mm512_permutexvar_epi8(by_lane, load_vector<__m512i>(line));
        if (i % 2 == 0) {
          if (i % kRun == 0) tables[row] = table_at(entries[row] + group + i / kRun);
          codes[row] = _mm512_multishift_epi64_epi8(i == 0 ? bits : bits + _mm512_set1_epi8(16), lines[row]);
          // The fifth bit of an index picks the group.
          if constexpr (kRun == 1) codes[row] = (codes[row] & _mm512_set1_epi8(15)) | _mm512_set1_epi16(16 << 8);
        } else {
          codes[row] = _mm512_srli_epi16(codes[row], 8);
        }
        return __m512bh(_mm512_permutexvar_epi16(codes[row], tables[row]));
      };
      tile.add(load, starts, step + i);
    }
  }
};

// Returns false, having done nothing, unless the tokens are few, the span is whole lines, and of a group and a line one
// divides the other.
template <class Code, int kTokens = kFewTokens<Code>>
bool multiply_lines(const Span<Code>& span, const Inputs& inputs, Sums* sums) {
  if constexpr (kTokens > 1) {
    if (inputs.tokens < kTokens) return multiply_lines<Code, kTokens - 1>(span, inputs, sums);
  }
  if (inputs.tokens > kTokens || (span.end - span.begin) % kLineDepth != 0) return false;
  if (span.run % kStepsOfLine == 0) {
    LineProduct<Code, kStepsOfLine, kTokens>::multiply(span, inputs, sums);
  } else if (span.run == 2) {
    LineProduct<Code, 2, kTokens>::multiply(span, inputs, sums);
  } else if (span.run == 1) {
    LineProduct<Code, 1, kTokens>::multiply(span, inputs, sums);
  } else {
    return false;
  }
  return true;
}

template <class Code>
void multiply_four_bit(const QuantizedPanel& panel, const Inputs& inputs, Sums* sums) {
  for (Span<Code> span(panel); span.start_at(span.end);) {
    if (multiply_lines(span, inputs, sums)) continue;
    (inputs.tokens <= kFewTokens<Code> ? multiply_few<Code> : multiply_many<Code>)(span, inputs, sums);
  }
}

}  // namespace
}  // namespace moiety::cpu
