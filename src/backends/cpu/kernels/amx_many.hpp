// A panel by many tokens with AMX: pairs of bundles take turns to pass through a block of the depth.
//
// Between blocks the sums are stored and loaded as they are, so their bits are those of one pass over the whole depth.
#pragma once

#include "backends/cpu/kernels/amx_bundles.hpp"
#include "backends/cpu/kernels/amx_instructions.hpp"

namespace moiety::cpu {
namespace {  // NOLINT(google-build-namespaces): see kernels.hpp

inline bool has_many_tokens(const Inputs& inputs) {
  return inputs.interleaved != nullptr && inputs.tokens > 3 * kBundleTokens;
}

// Prefetches the next panel, whose rows have `length` bytes, in four runs. It spreads that evenly over so many steps:
// in the first pass alone, memory would hold up that pass and be idle in the others.
class PacedPrefetch {
 public:
  PacedPrefetch(const Panel& panel, std::int64_t length, std::int64_t steps)
      : data_(panel.data),
        row_bytes_(panel.row_bytes),
        length_(length),
        lines_((length + kCacheLine - 1) / kCacheLine * kRunRows),
        steps_(steps),
        row_(kPanelWidth * panel.row_bytes) {}

  [[gnu::always_inline]] void step() {
    for (due_ += lines_; due_ >= steps_; due_ -= steps_) {
#pragma GCC unroll 4
      for (int first = 0; first < kPanelWidth; first += kRunRows) prefetch(data_, row_ + first * row_bytes_ + offset_);
      offset_ += kCacheLine;
      if (offset_ < length_) continue;
      offset_ = 0;
      row_ += row_bytes_;
    }
  }

 private:
  static constexpr int kRunRows = kPanelWidth / 4;

  const std::byte* data_;
  std::int64_t row_bytes_;
  std::int64_t length_;
  std::int64_t lines_;  // of each run
  std::int64_t steps_;
  std::int64_t row_;         // where the first run's current row starts
  std::int64_t offset_ = 0;  // in that row
  std::int64_t due_ = 0;     // lines that are owed, times `steps_`
};

// The tile registers hold the sums of the panel's two halves with two bundles (0 to 3), the halves' weights (4, 5) and
// the bundles (6, 7). They are always whole. Rows past the panel's and columns past a narrow bundle's then get
// meaningless sums, which do not touch the others.
class ManyTokens {
 public:
  // In bf16. All kPanelWidth rows are read.
  struct Weights {
    const std::byte* data;
    std::int64_t row_bytes;
    std::int64_t step_bytes;
  };

  // A row of the panel, as it is stored, has `length` bytes.
  ManyTokens(const Panel& panel, std::int64_t length, const Inputs& inputs)
      : inputs_(inputs),
        steps_((panel.depth + kStep - 1) / kStep),
        bundles_((inputs.tokens + kBundleTokens - 1) / kBundleTokens),
        prefetch_(panel, length, steps_ * bundles_) {
    amx::Shapes shapes;
    for (int tile = 0; tile < 8; ++tile) {
      shapes.rows[tile] = kHalf;
      shapes.row_bytes[tile] = kRowBytes;
    }
    amx::configure(shapes);
  }

  // The next steps of the depth.
  void multiply(const Weights& weights, std::int64_t steps) {
    for (int bundle = 0; bundle + 1 < bundles_; bundle += 2) pass<true>(bundle, weights, steps);
    if (bundles_ % 2 != 0) pass<false>(bundles_ - 1, weights, steps);
    done_ += steps;
  }

  void finish(Sums* sums) const {
    for (int bundle = 0; bundle < bundles_; ++bundle) {
      for (const int row : {0, kHalf}) {
        add_transposed(totals_[bundle] + row, tokens_of(bundle), row, sums + bundle * kBundleTokens, kBundleTokens);
      }
    }
  }

 private:
  static constexpr int kRowBytes = sizeof(__m512i);

  struct Bundle {
    const std::byte* next;
    std::int64_t pitch;

    template <int kRegister>
    [[gnu::always_inline]] void load() {
      amx::load_once<kRegister>(next, pitch);
      next += kStep / 2 * pitch;
    }
  };

  int tokens_of(int bundle) const { return least(kBundleTokens, inputs_.tokens - bundle * kBundleTokens); }

  Bundle bundle_at(int bundle) const {
    const int pitch = 4 * bundle_width(tokens_of(bundle));
    return {inputs_.interleaved + (bundle * steps_ * kRowBytes + done_ * pitch) * (kStep / 2), pitch};
  }

  template <int kRegister>
  [[gnu::always_inline]] void resume(const __m512i* sums) const {
    done_ == 0 ? amx::zero<kRegister>() : amx::load<kRegister>(sums, kRowBytes);
  }

  // It works on copies, so that all stays in registers.
  template <bool kTwoBundles>
  [[gnu::noinline]] void pass(int bundle, Weights weights, std::int64_t steps) {
    Bundle first = bundle_at(bundle);
    Bundle second = bundle_at(bundle + int{kTwoBundles});
    PacedPrefetch prefetch = prefetch_;
    auto* totals = totals_ + bundle;
    resume<0>(totals[0]);
    resume<1>(totals[0] + kHalf);
    if constexpr (kTwoBundles) {
      resume<2>(totals[1]);
      resume<3>(totals[1] + kHalf);
    }
    for (std::int64_t step = 0; step < steps; ++step) {
      const std::byte* rows = weights.data + step * weights.step_bytes;
      first.load<6>();
      amx::load<4>(rows, weights.row_bytes);
      amx::multiply_add<0, 4, 6>();
      amx::load<5>(rows + kHalf * weights.row_bytes, weights.row_bytes);
      amx::multiply_add<1, 5, 6>();
      prefetch.step();
      if constexpr (kTwoBundles) {
        second.load<7>();
        amx::multiply_add<2, 4, 7>();
        amx::multiply_add<3, 5, 7>();
        prefetch.step();
      }
    }
    amx::store<0>(totals[0], kRowBytes);
    amx::store<1>(totals[0] + kHalf, kRowBytes);
    if constexpr (kTwoBundles) {
      amx::store<2>(totals[1], kRowBytes);
      amx::store<3>(totals[1] + kHalf, kRowBytes);
    }
    prefetch_ = prefetch;
  }

  const Inputs& inputs_;
  std::int64_t steps_;
  int bundles_;
  PacedPrefetch prefetch_;
  std::int64_t done_ = 0;  // steps
  __m512i totals_[kMostTokens / kBundleTokens][kPanelWidth];
};

}  // namespace
}  // namespace moiety::cpu
