// From the base GEMV's sums to a phase's results: the adapter's expand, then the scale and the bias.
#pragma once

#include "backends/cuda/arch/mma.cuh"
#include "backends/cuda/arch/sm80.cuh"
#include "backends/cuda/experts/gemv/handoff.cuh"
#include "backends/cuda/experts/gemv/routing.cuh"

namespace moiety::cuda {

inline constexpr int kExpandRows = 32;  // weight rows for each warp: two MMAs of sixteen

/// A warp's rows of one pair. The base sums are the MMAs' initial accumulators, as in the grouped kernel's mainloop.
///
/// A thread holds two halves of each sixteen rows (see SixteenTokens). Even columns of the MMA take the first half's
/// shrunk vector, and odd ones the second's, so gate and up need only one MMA.
template <DType Type>
class Expand {
 public:
  __device__ __forceinline__ Expand(const ExpertsParams& params, const GemvHandoff& handoff, Phase phase, GemvPair pair,
                                    int expert, const GemvAdapter& adapter, float scale, int first_row)
      : gemm_(params.sets[pair.set].gemms[phase]),
        first_row_(first_row),
        scale_(scale),
        base_sums_(handoff.sums[phase].of(pair.index) + first_row + lane_index() / 4),
        shrunk_(handoff.shrunk[phase].of(pair.index) + lane_index() % 4 * 2) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Strided& bias = gemm_.bias[matrix_of(half)];
      biases_[half] = bias && feature(half) < gemm_.features ? bias.value(expert, feature(half)) : 0;
    }
    if (adapter.slot >= 0) find_factors(params, expert, adapter);
    load_b();
  }

  /// Of this thread's results.
  __device__ __forceinline__ int feature(int half) const { return feature_in(lane_index() % 4 / 2, half); }

  /// Polls for the gemv kernel's results, and returns both halves. Lanes 2i and 2i + 1 get the same. Unless it is
  /// `live`, it reads no result and only warms the instruction cache.
  __device__ __forceinline__ float2 finish(bool live) {
    float sums[2][4] = {};
#pragma unroll 1
    for (bool first = true;; first = false, next_rank_chunk()) {
      const bool present = (lane_index() / 4 % 2 == 0 ? ranks_[0] : ranks_[1]) > 0;
      uint2 shrunk;
      poll([&] {
        shrunk = live && present ? uint2{arch::load_relaxed(shrunk_), arch::load_relaxed(shrunk_ + 8)} : uint2{};
        bool any_sentinel = false;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& sum = sums[i / 2][i % 2 * 3];
          if (live && first) sum = __uint_as_float(arch::load_relaxed(base_sums_ + i * 8));
          any_sentinel |= __float_as_uint(sum) == kSentinel;
        }
        return any_sentinel || has_sentinel_half({shrunk.x, shrunk.y});
      });
#pragma unroll
      for (int sixteen = 0; sixteen < 2; ++sixteen)
        arch::mma<Type>(sums[sixteen], arch::as_operand(b_[sixteen]), shrunk);
      if (!live || max(ranks_[0], ranks_[1]) <= kChunkRanks) break;
    }
    const auto result = [&](int half) {
      const auto own = [&](int i) { return lane_index() % 4 < 2 ? sums[0][i] : sums[1][i]; };
      // In the grouped kernel, an overflow in gate's shrink also makes up NaN, and the reverse, since each meets zeros
      // of the other's B. Adding zero times the other's sum gives the same here, so that no clamp hides it.
      return fmaf(fmaf(0, shrinks_twice_ ? own(1 + half) : 0, own(3 * half)), scale_, biases_[half]);
    };
    return {result(0), result(1)};
  }

 private:
  __device__ __forceinline__ int matrix_of(int half) const { return gemm_.paired ? half : 0; }
  __device__ __forceinline__ int feature_in(int sixteen, int half) const {
    const int row = first_row_ + sixteen * 16;
    return (gemm_.paired ? row / 2 : row + half * 8) + lane_index() / 4;
  }

  __device__ __forceinline__ void find_factors(const ExpertsParams& params, int expert, const GemvAdapter& adapter) {
    const auto& factors = adapter.factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ranks_[half] = params.slots.rank_of(adapter.slot, factors[half].rank);
      const auto* b = static_cast<const std::uint16_t*>(factors[half].b) + expert * factors[half].b_expert_stride;
#pragma unroll
      for (int sixteen = 0; sixteen < 2; ++sixteen) {
        // Rows past the last read the last again: their results are not stored.
        const std::int64_t row = min(feature_in(sixteen, half), gemm_.features - 1);
        b_rows_[sixteen][half] =
            reinterpret_cast<const std::uint32_t*>(b + row * factors[half].b_row_stride) + lane_index() % 4;
      }
#pragma unroll 1
      for (int rank = (1 + lane_index() % 4) * kChunkRanks; rank < ranks_[half]; rank += 4 * kChunkRanks) {
        for (const auto& rows : b_rows_) prefetch_to_l2(rows[half] + rank / 2);
      }
    }
    shrinks_twice_ = gemm_.paired && !shrinks_once(factors[0], factors[1]);
    if (shrinks_twice_ && lane_index() / 4 % 2 == 1) shrunk_ += round_up(ranks_[0], kChunkRanks);
  }

  __device__ __forceinline__ void next_rank_chunk() {
    shrunk_ += kChunkRanks;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ranks_[half] -= kChunkRanks;
      for (auto& rows : b_rows_) rows[half] += kChunkRanks / 2;
    }
    load_b();
  }

  __device__ __forceinline__ void load_b() {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i % 2;
      const int rank = i / 2 % 2 * 8;
      const int left = ranks_[half] - rank - lane_index() % 4 * 2;
      const std::uint32_t two = left > 0 ? __ldcg(b_rows_[i / 4][half] + rank / 2) : 0;
      b_[i / 4][i % 4] = left > 1 ? two : two & 0xFFFF;
    }
  }

  const GemmParams& gemm_;
  const int first_row_;
  const float scale_;
  const float* const base_sums_;
  const std::uint16_t* shrunk_;
  float biases_[2];
  bool shrinks_twice_ = false;
  int ranks_[2] = {};  // that remain, from the present rank chunk on
  const std::uint32_t* b_rows_[2][2] = {};
  std::uint32_t b_[2][4];
};

}  // namespace moiety::cuda
