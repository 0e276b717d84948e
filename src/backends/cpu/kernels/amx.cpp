// Products in bf16 with AMX.
//
// Weights are the left side, sixteen rows by 32 inputs at a time, so plain ones are read where they lie. Tokens are the
// right side, interleaved by pairs of inputs. A token's column of sums does not depend on the others, nor on how many
// there are. So even one token is multiplied here, and it has the bits that it has among many.
#include "backends/cpu/kernels/amx_expand.hpp"
#include "backends/cpu/kernels/amx_many.hpp"

namespace moiety::cpu {
namespace {

constexpr int kBlockDepth = 2048;  // divides every Span

// A panel by one bundle or two, in the tile registers:
//   0, 1   the sums of the panel's halves with the first bundle
//   2, 3   those with the second
//   4, 5   the halves' weights
//   6, 7   the bundles
// A load waits for the last reader of its register. So with one bundle, odd steps use the idle 2, 3 and 7.
class Pass {
 public:
  enum Step { kEven, kOdd, kWide };

  Pass(int rows, int tokens) : tall_(rows > kHalf), wide_(tokens > kBundleTokens) {
    tokens_[0] = least(tokens, kBundleTokens);
    tokens_[1] = wide_ ? tokens - kBundleTokens : tokens;
    amx::Shapes shapes;
    for (int side = 0; side < 2; ++side) {
      pitch_[side] = 4 * bundle_width(tokens_[side]);
      shapes.rows[side] = shapes.rows[2 + side] = shapes.rows[4 + side] =
          side == 1 && tall_ ? rows - kHalf : least(rows, kHalf);
      shapes.rows[6 + side] = kStep / 2;
      shapes.row_bytes[4 + side] = 2 * kStep;
      shapes.row_bytes[6 + side] = pitch_[side];
    }
    shapes.row_bytes[0] = shapes.row_bytes[1] = pitch_[0];
    shapes.row_bytes[2] = shapes.row_bytes[3] = wide_ ? pitch_[1] : 2 * kStep;
    amx::configure(shapes);
    amx::zero<0>();
    amx::zero<1>();
    if (wide_) amx::zero<2>();
    if (wide_) amx::zero<3>();
  }

  // The next steps read these bundles, from input `begin` on.
  void seek(const std::byte* bundles, std::int64_t begin, std::int64_t depth) {
    next_[0] = bundles + begin / 2 * pitch_[0];
    next_[1] = wide_ ? bundles + depth / 2 * pitch_[0] + begin / 2 * pitch_[1] : next_[0];
  }

  void skip(int steps) {
    for (int bundle = 0; bundle < 2; ++bundle) next_[bundle] += steps * kStep / 2 * pitch_[bundle];
  }
  bool wide() const { return wide_; }

  [[gnu::always_inline]] void step(const void* weights, std::int64_t row_bytes) {
    step(weights, row_bytes, [] {});
  }
  template <class Work>
  [[gnu::always_inline]] void step(const void* weights, std::int64_t row_bytes, const Work& meanwhile) {
    if (wide_) return step<kWide>(weights, row_bytes, tall_, meanwhile);
    odd_ = !odd_;
    odd_ ? step<kOdd>(weights, row_bytes, tall_, meanwhile) : step<kEven>(weights, row_bytes, tall_, meanwhile);
  }

  // If the panel is `tall`, it calls meanwhile() four times, each while an instruction is under way.
  template <Step kKind, class Work>
  [[gnu::always_inline]] void step(const void* weights, std::int64_t row_bytes, bool tall, const Work& meanwhile) {
    constexpr int kBundle = kKind == kOdd ? 7 : 6;
    constexpr int kLow = kKind == kOdd ? 2 : 4;
    amx::load<kBundle>(advance(0), pitch_[0]);
    if constexpr (kKind == kWide) amx::load<7>(advance(1), pitch_[1]);
    meanwhile();
    amx::load<kLow>(weights, row_bytes);
    meanwhile();
    amx::multiply_add<0, kLow, kBundle>();
    if constexpr (kKind == kWide) amx::multiply_add<2, kLow, 7>();
    if (!tall) return;
    meanwhile();
    amx::load<kLow + 1>(static_cast<const std::byte*>(weights) + kHalf * row_bytes, row_bytes);
    meanwhile();
    amx::multiply_add<1, kLow + 1, kBundle>();
    if constexpr (kKind == kWide) amx::multiply_add<3, kLow + 1, 7>();
  }

  [[gnu::always_inline]] void finish(Sums* sums) const {
    __m512i stored[4][kHalf];
    amx::store<0>(stored[0], pitch_[0]);
    if (tall_) amx::store<1>(stored[1], pitch_[0]);
    if (wide_) amx::store<2>(stored[2], pitch_[1]);
    if (wide_ && tall_) amx::store<3>(stored[3], pitch_[1]);
    for (int bundle = 0; bundle <= int{wide_}; ++bundle) {
      for (int half = 0; half <= int{tall_}; ++half) {
        add_transposed(stored[2 * bundle + half], tokens_[bundle], half * kHalf, sums + bundle * kBundleTokens,
                       bundle_width(tokens_[bundle]));
      }
    }
  }

 private:
  [[gnu::always_inline]] const std::byte* advance(int bundle) {
    const std::byte* current = next_[bundle];
    next_[bundle] += kStep / 2 * pitch_[bundle];
    return current;
  }

  bool tall_;
  bool wide_;
  bool odd_ = false;
  int tokens_[2];
  std::int64_t pitch_[2];
  const std::byte* next_[2] = {};
};

// Calls multiply_block(pass, begin) for each block of the depth in each pass.
template <class MultiplyBlock>
void for_each_block(WeightFormat format, const Panel& panel, const Inputs& inputs, Sums* sums,
                    const MultiplyBlock& multiply_block) {
  const std::int64_t depth = (panel.depth + kStep - 1) / kStep * kStep;
  const int pass_tokens = (inputs.interleaved != nullptr ? 2 : 1) * kBundleTokens;
  for (int first = 0; first < inputs.tokens; first += pass_tokens) {
    const int tokens = least(pass_tokens, inputs.tokens - first);
    Pass pass(panel.rows, tokens);
    for (std::int64_t begin = 0; begin < depth; begin += kBlockDepth) {
      alignas(kCacheLine) std::byte own[kBlockDepth * kBundleTokens * 2];
      if (inputs.interleaved != nullptr) {
        pass.seek(inputs.interleaved + 2 * first * depth, begin, depth);
      } else {
        interleave_bundle(format, inputs.operands + first, tokens, begin, least(begin + kBlockDepth, depth), own);
        pass.seek(own, 0, 0);
      }
      multiply_block(pass, begin);
    }
    pass.finish(sums + first);
  }
}

// Copies the ends of a panel's rows, from `offset` on, and fills `to` with zeros.
template <int kVectors>
void copy_ends(const Panel& panel, std::int64_t offset, int bytes, __m512i (&to)[kPanelWidth][kVectors]) {
  for (int row = 0; row < panel.rows; ++row) {
    for (int i = 0; i < kVectors; ++i) {
      const int left = bytes - i * kCacheLine;
      const std::uint64_t wanted = left <= 0 ? 0 : ~std::uint64_t{0} >> (kCacheLine - least(left, kCacheLine));
      to[row][i] = _mm512_maskz_loadu_epi8(wanted, panel.data + row * panel.row_bytes + offset + i * kCacheLine);
    }
  }
}

// Prefetches as much of the next panel as kBytes of each row of this one, from `offset` on. Those are 32 short runs,
// for which memory is slow. So rows of `length` bytes that lie end to end are prefetched in four long ones.
template <int kBytes>
class Lookahead {
 public:
  Lookahead(const Panel& panel, std::int64_t length, std::int64_t offset)
      : data_(panel.data),
        ahead_(kPanelWidth * panel.row_bytes + offset * (panel.row_bytes == length ? kPanelWidth / 4 : 1)),
        step_(panel.row_bytes == length ? kBytes : panel.row_bytes),
        quarter_(kPanelWidth / 4 * panel.row_bytes) {}

  [[gnu::always_inline]] void fetch_an_eighth() {
#pragma GCC unroll 8
    for (int line = 0; line < 4 * kBytes / kCacheLine; ++line) {
      prefetch(data_, ahead_ + line % 4 * quarter_ + line / 4 * kCacheLine);
    }
    ahead_ += step_;
  }

 private:
  const std::byte* data_;
  std::int64_t ahead_;
  std::int64_t step_;
  std::int64_t quarter_;
};

void multiply_plain(const Panel& panel, const Inputs& inputs, Sums* sums) {
  const std::int64_t length = 2 * panel.depth;
  if (has_many_tokens(inputs) && panel.rows == kPanelWidth && panel.depth % kStep == 0) {
    ManyTokens product(panel, length, inputs);
    product.multiply({panel.data, panel.row_bytes, kCacheLine}, panel.depth / kStep);
    return product.finish(sums);
  }
  bool cached = false;  // after the first pass
  for_each_block(WeightFormat::kPlain, panel, inputs, sums, [&](Pass& pass, std::int64_t begin) {
    const std::int64_t end = least(2 * (begin + kBlockDepth), length);
    std::int64_t offset = 2 * begin;
    for (; offset + kCacheLine <= end; offset += kCacheLine) {
      if (!cached && panel.rows == kPanelWidth) {
        Lookahead<kCacheLine> lookahead(panel, length, offset);
        pass.step(
            panel.data + offset, panel.row_bytes, [&]() __attribute__((always_inline)) {
              lookahead.fetch_an_eighth();
              lookahead.fetch_an_eighth();
            });
        continue;
      }
      if (!cached && offset + kLongRow < length) {  // as a rule an adapter's A, which nothing has prefetched
        for (int row = 0; row < panel.rows; ++row) prefetch(panel.data + row * panel.row_bytes, offset + kLongRow);
      }
      pass.step(panel.data + offset, panel.row_bytes);
    }
    cached |= end == length;
    if (offset == end) return;
    __m512i padded[kPanelWidth][1];
    copy_ends(panel, offset, static_cast<int>(end - offset), padded);
    pass.step(padded, sizeof(padded[0]));
  });
}

// Tile registers load only from memory. So a round of steps is decoded into L1 while the last round is multiplied.
constexpr int kRoundSteps = kPackedDepth / kStep;
using Round = __m512i[kRoundSteps][kPanelWidth];

// Decodes the rows of one round in turn. Aligned runs of kRun steps share their groups.
template <class Code, int kRun>
struct Decoder {
  static constexpr int kStepBytes = Span<Code>::kStepBytes;
  static constexpr int kRoundBytes = kRoundSteps * kStepBytes;

  [[gnu::always_inline]] void decode_row() {
#pragma GCC unroll 4
    for (int run = 0; run < kRoundSteps / kRun; ++run) {
      const auto group = Span<Code>::group(run == 0 ? entry : entry + runs[run]);
#pragma GCC unroll 4
      for (int step = run * kRun; step < (run + 1) * kRun; ++step) {
        to[step * kPanelWidth] = __m512i(Code::load(codes + step * kStepBytes, group));
      }
    }
    codes += row_bytes;
    entry += entry_pitch;
    ++to;
  }

  const std::byte* codes;
  std::int64_t row_bytes;
  const float* entry;
  std::int64_t entry_pitch;
  std::int64_t runs[kRoundSteps / kRun];  // from `entry` to each one's
  __m512i* to;
  Lookahead<kRoundBytes> lookahead;
};

// The two take turns every two rows: in longer turns each would wait for the other. Its arguments are copies, and it is
// a function of its own, so that all stays in registers.
template <Pass::Step kFirst, Pass::Step kSecond, class Decoder>
[[gnu::noinline]] void decode_and_multiply(Decoder decoder, const Round& last, Pass& callers) {
  Pass pass = callers;
#pragma GCC unroll 1
  for (int step = 0; step < kRoundSteps; step += 2) {
    int turn = 0;
    const auto decode = [&]() __attribute__((always_inline)) {
      if (turn++ % 2 == 0) decoder.lookahead.fetch_an_eighth();
      decoder.decode_row();
      decoder.decode_row();
    };
    pass.step<kFirst>(last[step], sizeof(__m512i), true, decode);
    pass.step<kSecond>(last[step + 1], sizeof(__m512i), true, decode);
  }
  callers.skip(kRoundSteps);
}

template <class Code>
using PaddedCodes = __m512i[kPanelWidth][kRoundSteps * Span<Code>::kStepBytes / kCacheLine];

// For the round that starts at the span's step `first`.
template <int kRun, class Code>
[[gnu::always_inline]] inline Decoder<Code, kRun> decoder_of(const Span<Code>& span, int first, __m512i* to,
                                                             PaddedCodes<Code>& padded) {
  constexpr int kRoundBytes = Decoder<Code, kRun>::kRoundBytes;
  const Panel& panel = span.panel.codes;
  const std::int64_t length = (panel.depth * Code::kBits + 7) / 8;
  const std::int64_t offset = span.begin * Code::kBits / 8 + first * Span<Code>::kStepBytes;
  const int first_run = first / span.run;
  Decoder<Code, kRun> decoder{.codes = panel.data + offset * (span.panel.packed ? kPanelWidth : 1),
                              .row_bytes = span.panel.packed ? kRoundBytes : panel.row_bytes,
                              .entry = span.entry(0, first_run),
                              .entry_pitch = span.pitch,
                              .to = to,
                              .lookahead = {panel, length, offset}};
  for (int run = 1; run < kRoundSteps / kRun; ++run) {
    decoder.runs[run] = (least(first + run * kRun, span.steps - 1) / span.run - first_run) * Code::kGroups;
  }
  if (first + kRoundSteps > span.whole_steps) {
    copy_ends(panel, offset, static_cast<int>(length - offset), padded);
    decoder.codes = reinterpret_cast<const std::byte*>(padded);
    decoder.row_bytes = kRoundBytes;
  }
  return decoder;
}

// One block.
template <class Code, int kRun>
void multiply_decoded(const Span<Code>& span, std::int64_t begin, Pass& pass) {
  const Panel& panel = span.panel.codes;
  const int first_step = static_cast<int>((begin - span.begin) / kStep);
  const int end_step = least(first_step + kBlockDepth / kStep, span.steps);

  Round rounds[2];
  PaddedCodes<Code> padded;
  int staged = 0;  // the steps of the last round
  for (int first = first_step; first < end_step; first += kRoundSteps) {
    auto decoder = decoder_of<kRun>(span, first, rounds[first / kRoundSteps % 2][0], padded);
    const Round& last = rounds[1 - first / kRoundSteps % 2];
    if (staged == 0 || panel.rows < kPanelWidth) {
      for (int row = 0; row < panel.rows; ++row) {
        if (row % 4 == 0) decoder.lookahead.fetch_an_eighth();
        decoder.decode_row();
      }
      for (int step = 0; step < staged; ++step) pass.step(last[step], sizeof(__m512i));
    } else if (pass.wide()) {
      decode_and_multiply<Pass::kWide, Pass::kWide>(decoder, last, pass);
    } else {
      decode_and_multiply<Pass::kEven, Pass::kOdd>(decoder, last, pass);
    }
    staged = least(kRoundSteps, end_step - first);
  }
  for (int step = 0; step < staged; ++step) pass.step(rounds[(end_step - 1) / kRoundSteps % 2][step], sizeof(__m512i));
}

template <class Code, int kRun>
void multiply_decoded_by_few(const QuantizedPanel& panel, const Inputs& inputs, Sums* sums) {
  Span<Code> span(panel);
  for_each_block(panel.format, panel.codes, inputs, sums, [&](Pass& pass, std::int64_t begin) {
    if (begin < span.begin || begin >= span.end) span.start_at(begin);
    multiply_decoded<Code, kRun>(span, begin, pass);
  });
}

// A block is decoded once, for all the tokens.
template <class Code, int kRun>
void multiply_decoded_by_many(const QuantizedPanel& panel, const Inputs& inputs, Sums* sums) {
  constexpr int kBlockSteps = kBlockDepth / kStep;
  const int rows = panel.codes.rows;
  ManyTokens product(panel.codes, (panel.codes.depth * Code::kBits + 7) / 8, inputs);
  __m512i decoded[kBlockSteps][kPanelWidth];
  PaddedCodes<Code> padded;
  for (Span<Code> span(panel); span.start_at(span.end);) {
    for (int first = 0; first < span.steps; first += kBlockSteps) {
      const int steps = least(kBlockSteps, span.steps - first);
      for (int step = 0; step < steps; step += kRoundSteps) {
        auto decoder = decoder_of<kRun>(span, first + step, decoded[step], padded);
        for (int row = 0; row < rows; ++row) decoder.decode_row();
      }
      product.multiply({reinterpret_cast<const std::byte*>(decoded), sizeof(__m512i), sizeof(decoded[0])}, steps);
    }
  }
  product.finish(sums);
}

template <class Code, int kRun>
void multiply_runs(const QuantizedPanel& panel, const Inputs& inputs, Sums* sums) {
  (has_many_tokens(inputs) ? multiply_decoded_by_many<Code, kRun> : multiply_decoded_by_few<Code, kRun>)(panel, inputs,
                                                                                                         sums);
}

void multiply_coded(const QuantizedPanel& panel, const Inputs& inputs, Sums* sums) {
  with_rounded_code<Order::kEveryFourth>(panel, [&]<class Code>(Code) {
    if constexpr (Code::kBits == 4 && Code::kGroups == 1) {  // these build a table for each run
      if (panel.group_size % (4 * kStep) == 0) return multiply_runs<Code, 4>(panel, inputs, sums);
      if (panel.group_size % (2 * kStep) == 0) return multiply_runs<Code, 2>(panel, inputs, sums);
    }
    multiply_runs<Code, 1>(panel, inputs, sums);
  });
}

void stream(const Sums* values, int tokens, float* const* places) {
  for (int token = 0; token < tokens; ++token) {
    for (const int half : {0, kHalf})
      _mm512_stream_ps(places[token] + half, _mm512_load_ps(values[token].values + half));
  }
}

}  // namespace

constinit const Multiplier kAmxMultiplier{.operand_size = Bf16Pairs::kOperandSize,
                                          .pack = Bf16Pairs::pack,
                                          .multiply = multiply_plain,
                                          .expand = expand_widened,
                                          .multiply_quantized = multiply_coded,
                                          .interleave = interleave,
                                          .reads_packed = true,
                                          .stream = stream};

}  // namespace moiety::cpu
