// Products in bf16 with AMX.
//
// Weights are the left side, sixteen rows by 32 inputs at a time, so plain ones are read where they lie. Tokens are the
// right side, interleaved by pairs of inputs. A token's column of sums does not depend on the others, nor on how many
// there are. So even one token is multiplied here, and it has the bits that it has among many.
#include "backends/cpu/kernels/amx_instructions.hpp"
#include "backends/cpu/kernels/avx512.hpp"

namespace moiety::cpu {
namespace {

constexpr int kStep = Bf16Pairs::kStep;
constexpr int kHalf = 16;          // of a panel's rows: those of one register
constexpr int kBlockDepth = 2048;  // divides every Span

// Of the next bundle, with its padding.
int bundle_width(int tokens) {
  return tokens > kBundleTokens / 2 ? kBundleTokens : tokens > 4 ? 8 : tokens > 2 ? 4 : tokens;
}

template <class Use>
void with_width(int width, const Use& use) {
  if (width == 1) return use.template operator()<1>();
  if (width == 2) return use.template operator()<2>();
  if (width == 4) return use.template operator()<4>();
  if (width == 8) return use.template operator()<8>();
  use.template operator()<kBundleTokens>();
}

// Writes [(end - begin) / 2][bundle_width(tokens)][2] values.
void interleave_bundle(WeightFormat format, const std::byte* const* operands, int tokens, std::int64_t begin,
                       std::int64_t end, std::byte* to) {
  const bool four_bit = format == WeightFormat::kInt4 || format == WeightFormat::kFp4;
  const __m512i order = lanes<std::uint16_t>([](int lane) { return input_at(Order::kEveryFourth, lane); });
  with_width(bundle_width(tokens), [&]<int kWidth> {
    const std::byte* rows[kWidth];
    for (int token = 0; token < kWidth; ++token) rows[token] = operands[least(token, tokens - 1)];
    auto* out = reinterpret_cast<__m512i*>(to);
    for (std::int64_t offset = 2 * begin, last = 2 * end; offset < last; offset += sizeof(__m512i)) {
      __m512i values[kWidth];
#pragma GCC unroll 16
      for (int token = 0; token < kWidth; ++token) {
        values[token] = load_vector<__m512i>(rows[token] + offset);
        if (four_bit) values[token] = _mm512_permutexvar_epi16(order, values[token]);
      }
      zip(values);
#pragma GCC unroll 16
      for (const __m512i& vector : values) *out++ = vector;
    }
  });
}

void interleave(WeightFormat format, const Inputs& inputs, std::int64_t begin, std::int64_t end, std::int64_t depth) {
  for (int first = 0; first < inputs.tokens; first += kBundleTokens) {
    const int tokens = least(kBundleTokens, inputs.tokens - first);
    interleave_bundle(format, inputs.operands + first, tokens, begin, end,
                      inputs.interleaved + 2 * (first * depth + begin * bundle_width(tokens)));
  }
}

// A panel by one bundle or two, in the tile registers:
//   0, 1   the sums of the panel's halves with the first bundle
//   2, 3   those with the second
//   4, 5   the halves' weights
//   6, 7   the bundles
// A load waits for the last reader of its register. So with one bundle, odd steps use the idle 2, 3 and 7.
class Pass {
 public:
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

  [[gnu::always_inline]] void step(const void* weights, std::int64_t row_bytes) {
    load_bundles();
    load_half<0>(weights, row_bytes);
    multiply_half<0>();
    load_half<1>(weights, row_bytes);
    multiply_half<1>();
  }

  // The parts of a step, for a caller that has other work to put between them.
  [[gnu::always_inline]] void load_bundles() {
    odd_ = !wide_ && !odd_;
    if (odd_) return amx::load<7>(advance(0), pitch_[0]);
    amx::load<6>(advance(0), pitch_[0]);
    if (wide_) amx::load<7>(advance(1), pitch_[1]);
  }
  template <int kWhich>
  [[gnu::always_inline]] void load_half(const void* weights, std::int64_t row_bytes) const {
    if (kWhich == 1 && !tall_) return;
    const std::byte* half = static_cast<const std::byte*>(weights) + kWhich * kHalf * row_bytes;
    odd_ ? amx::load<2 + kWhich>(half, row_bytes) : amx::load<4 + kWhich>(half, row_bytes);
  }
  template <int kWhich>
  [[gnu::always_inline]] void multiply_half() const {
    if (kWhich == 1 && !tall_) return;
    if (odd_) return amx::multiply_add<kWhich, 2 + kWhich, 7>();
    amx::multiply_add<kWhich, 4 + kWhich, 6>();
    if (wide_) amx::multiply_add<2 + kWhich, 4 + kWhich, 7>();
  }

  [[gnu::always_inline]] void finish(Sums* sums) const {
    __m512i stored[4][kHalf];
    amx::store<0>(stored[0], pitch_[0]);
    if (tall_) amx::store<1>(stored[1], pitch_[0]);
    if (wide_) amx::store<2>(stored[2], pitch_[1]);
    if (wide_ && tall_) amx::store<3>(stored[3], pitch_[1]);
    for (int bundle = 0; bundle <= int{wide_}; ++bundle) {
      for (int half = 0; half <= int{tall_}; ++half) {
        add(stored[2 * bundle + half], tokens_[bundle], half * kHalf, sums + bundle * kBundleTokens);
      }
    }
  }

 private:
  [[gnu::always_inline]] const std::byte* advance(int bundle) {
    const std::byte* current = next_[bundle];
    next_[bundle] += kStep / 2 * pitch_[bundle];
    return current;
  }

  [[gnu::noinline]] static void add(const __m512i* stored, int tokens, int column, Sums* sums) {
    with_width(bundle_width(tokens), [&]<int kWidth> {
      __m512i values[kWidth];
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) values[i] = stored[i];
      unzip(values);
#pragma GCC unroll 16
      for (int token = 0; token < kWidth; ++token) {
        if (token < tokens) add_to(sums[token].values + column, __m512(values[token]));
      }
    });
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

// Prefetches along each row, and past its end in the next panel, if there can be one.
void prefetch_rows(const Panel& panel, std::int64_t length, std::int64_t offset) {
  std::int64_t ahead = offset + least<std::int64_t>(kLongRow, length);
  if (ahead >= length) {
    if (panel.rows < kPanelWidth) return;
    ahead += kPanelWidth * panel.row_bytes - length;
  }
  for (int row = 0; row < panel.rows; ++row) prefetch(panel.data + row * panel.row_bytes, ahead);
}

void multiply_plain(const Panel& panel, const Inputs& inputs, Sums* sums) {
  const std::int64_t length = 2 * panel.depth;
  bool cached = false;  // after the first pass
  for_each_block(WeightFormat::kPlain, panel, inputs, sums, [&](Pass& pass, std::int64_t begin) {
    const std::int64_t end = least(2 * (begin + kBlockDepth), length);
    std::int64_t offset = 2 * begin;
    for (; offset + kCacheLine <= end; offset += kCacheLine) {
      if (!cached) prefetch_rows(panel, length, offset);
      pass.step(panel.data + offset, panel.row_bytes);
    }
    cached |= end == length;
    if (offset == end) return;
    __m512i padded[kPanelWidth][1];
    copy_ends(panel, offset, static_cast<int>(end - offset), padded);
    pass.step(padded, sizeof(padded[0]));
  });
}

// Prefetches the panel that follows this one, in four long runs. A panel's codes are read in 32 short ones, for which
// memory is much slower.
class Lookahead {
 public:
  // Of rows of `length` bytes. None follows a panel that lacks some.
  Lookahead(const Panel& panel, std::int64_t length)
      : data_(panel.data),
        row_bytes_(panel.row_bytes),
        length_(length),
        row_(kPanelWidth * row_bytes_),
        rows_left_(panel.rows == kPanelWidth ? kRunRows : 0) {}

  [[gnu::always_inline]] void fetch_four_lines() {
    if (rows_left_ == 0) return;
#pragma GCC unroll 4
    for (int run = 0; run < 4; ++run) prefetch(data_, row_ + offset_ + run * kRunRows * row_bytes_);
    if ((offset_ += kCacheLine) < length_) return;
    offset_ = 0;
    row_ += row_bytes_;
    --rows_left_;
  }

 private:
  static constexpr int kRunRows = kPanelWidth / 4;

  const std::byte* data_;
  std::int64_t row_bytes_;
  std::int64_t length_;
  std::int64_t row_;
  std::int64_t offset_ = 0;
  int rows_left_;
};

// Tile registers load only from memory. So a round of steps is decoded into L1 while the last round is multiplied.
// The two take turns every two rows: in longer turns each would wait for the other.
constexpr int kRoundSteps = kPackedDepth / kStep;

// One block. Aligned runs of kRun steps share their groups.
template <class Code, int kRun>
[[gnu::noinline]] void multiply_decoded(const Span<Code>& span, std::int64_t begin, Pass& callers_pass,
                                        Lookahead& callers_lookahead) {
  constexpr int kStepBytes = Span<Code>::kStepBytes;
  constexpr int kRoundBytes = kRoundSteps * kStepBytes;
  const Panel panel = span.panel.codes;
  const std::int64_t length = (panel.depth * Code::kBits + 7) / 8;
  const int first_step = static_cast<int>((begin - span.begin) / kStep);
  const int end_step = least(first_step + kBlockDepth / kStep, span.steps);

  // Copies can stay in registers.
  Pass pass = callers_pass;
  Lookahead lookahead = callers_lookahead;
  __m512i rounds[2][kRoundSteps][kPanelWidth];
  int staged = 0;           // the steps of the last round
  bool unfinished = false;  // whether a step still lacks its last part
  __m512i padded[kPanelWidth][kRoundBytes / kCacheLine];
  for (int first = first_step; first < end_step; first += kRoundSteps) {
    int runs[kRoundSteps / kRun];
    for (int i = 0; i < kRoundSteps / kRun; ++i) runs[i] = least(first + i * kRun, end_step - 1) / span.run;

    const std::int64_t offset = span.begin * Code::kBits / 8 + first * kStepBytes;
    const std::byte* from = panel.data + offset;
    std::int64_t row_bytes = panel.row_bytes;
    if (span.panel.packed) {
      from = panel.data + offset * kPanelWidth;
      row_bytes = kRoundBytes;
    } else if (first + kRoundSteps > span.whole_steps || panel.rows < kPanelWidth) {
      copy_ends(panel, offset, static_cast<int>(least<std::int64_t>(length - offset, kRoundBytes)), padded);
      from = reinterpret_cast<const std::byte*>(padded);
      row_bytes = kRoundBytes;
    }

    auto& next = rounds[first / kRoundSteps % 2];
    const auto& last = rounds[1 - first / kRoundSteps % 2];
    const auto decode = [&](int first_row) __attribute__((always_inline)) {
      if (first_row * kRoundBytes % (4 * kCacheLine) == 0) lookahead.fetch_four_lines();
      if (first_row >= panel.rows) return;
#pragma GCC unroll 2
      for (int row = first_row; row < first_row + 2; ++row, from += row_bytes) {
#pragma GCC unroll 4
        for (int i = 0; i < kRoundSteps / kRun; ++i) {
          const auto group = span.group(row, runs[i]);
#pragma GCC unroll 4
          for (int step = i * kRun; step < (i + 1) * kRun; ++step) {
            next[step][row] = __m512i(Code::load(from + step * kStepBytes, group));
          }
        }
      }
    };
#pragma GCC unroll 1
    for (int step = 0; step < kRoundSteps; ++step) {
      decode(8 * step);
      if (unfinished) pass.multiply_half<1>();
      if (staged > 0) pass.load_bundles();
      decode(8 * step + 2);
      if (staged > 0) pass.load_half<0>(last[step], sizeof(__m512i));
      decode(8 * step + 4);
      if (staged > 0) pass.multiply_half<0>();
      decode(8 * step + 6);
      if (staged > 0) pass.load_half<1>(last[step], sizeof(__m512i));
      unfinished = staged > 0;
    }
    staged = least(kRoundSteps, end_step - first);
  }
  if (unfinished) pass.multiply_half<1>();
  for (int step = 0; step < staged; ++step) pass.step(rounds[(end_step - 1) / kRoundSteps % 2][step], sizeof(__m512i));
  callers_pass = pass;
  callers_lookahead = lookahead;
}

void multiply_coded(const QuantizedPanel& panel, const Inputs& inputs, Sums* sums) {
  prefetch_groups(panel);
  with_rounded_code<Order::kEveryFourth>(panel, [&]<class Code>(Code) {
    auto* multiply_block = multiply_decoded<Code, 1>;
    if constexpr (Code::kBits == 4 && Code::kGroups == 1) {  // these build a table for each run
      if (panel.group_size % (2 * kStep) == 0) multiply_block = multiply_decoded<Code, 2>;
      if (panel.group_size % (4 * kStep) == 0) multiply_block = multiply_decoded<Code, 4>;
    }
    Span<Code> span(panel);
    Lookahead lookahead(panel.codes, (panel.codes.depth * Code::kBits + 7) / 8);
    for_each_block(panel.format, panel.codes, inputs, sums, [&](Pass& pass, std::int64_t begin) {
      if (begin < span.begin || begin >= span.end) span.start_at(begin);
      multiply_block(span, begin, pass, lookahead);
    });
  });
}

}  // namespace

constinit const Multiplier kAmxMultiplier{.operand_size = Bf16Pairs::kOperandSize,
                                          .pack = Bf16Pairs::pack,
                                          .multiply = multiply_plain,
                                          .expand = expand_pairs,
                                          .multiply_quantized = multiply_coded,
                                          .interleave = interleave,
                                          .reads_packed = true};

}  // namespace moiety::cpu
