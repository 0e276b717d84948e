// The one order in which W x is summed, whatever the batch and the kernel: a split-K with fixed splits.
//
// H is cut into at most kSplits splits. Each is summed from zero on the tensor cores, 32 columns at a time, and the
// splits' sums are added in order. Operands that do not share a 16-bit type are divided exactly into bf16 parts.
#pragma once

#include "backends/cuda/arch/mma.cuh"
#include "backends/cuda/lora/low_rank.cuh"

namespace moiety::cuda {

inline constexpr int kSplits = 16;
inline constexpr int kTileColumns = 64;  // of a k-tile; H is padded with zeros to a multiple of it
inline constexpr int kMmaTokens = 16;
inline constexpr int kMmaExperts = 8;
inline constexpr int kMmaColumns = 32;

MOIETY_HOST_DEVICE inline int split_columns(int hidden) { return round_up(ceil_div(hidden, kSplits), kTileColumns); }

/// A lane holds eight consecutive columns of each row that it serves: this row of the experts, and this row and the
/// one 8 later of the tokens. That permutes the instruction's columns alike in both operands, so loads can be wide.
__device__ __forceinline__ int fragment_row() { return lane_index() / 4; }
__device__ __forceinline__ int fragment_column() { return lane_index() % 4 * 8; }
/// Which token and expert of the 16 x 8 a lane's sum `i` belongs to.
__device__ __forceinline__ int sum_token(int i) { return fragment_row() + i / 2 * 8; }
__device__ __forceinline__ int sum_expert(int i) { return lane_index() % 4 * 2 + i % 2; }

/// Eight elements as they lie in memory.
template <DType kType>
struct Stored {
  static constexpr int kChunks = size_of(kType) / 2;
  uint4 chunks[kChunks];
};

/// Eight elements as a sum of 16-bit parts, the largest first.
template <int kParts>
struct Fragment {
  uint4 parts[kParts];
};

template <DType kType, DType kOther>
__device__ __forceinline__ auto fragment_of(const Stored<kType>& stored) {
  if constexpr (kType == DType::kBF16 || (kType == DType::kF16 && kOther == DType::kF16)) {
    return Fragment<1>{{stored.chunks[0]}};
  } else {
    constexpr int kParts = kType == DType::kF16 ? 2 : 3;
    Octet rest;
    if constexpr (kType == DType::kF16) {
      rest = widened<kType>(stored.chunks[0]);
    } else {
      rest = bits_as<Octet>(stored);
    }
    Fragment<kParts> fragment;
#pragma unroll
    for (uint4& part : fragment.parts) {
      unsigned words[4] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const unsigned leading = __float_as_uint(rest.values[i]) & 0xFFFF0000;
        words[i / 2] |= i % 2 == 0 ? leading >> 16 : leading;
        rest.values[i] -= __uint_as_float(leading);
      }
      part = {words[0], words[1], words[2], words[3]};
    }
    return fragment;
  }
}

/// Adds 32 columns of the GEMM. Pairs of parts that are too small to show in f32 are left out.
template <DType kInput, DType kWeight, int kTokenParts, int kExpertParts>
__device__ __forceinline__ void accumulate(float (&sums)[4], const Fragment<kTokenParts>& upper_token,
                                           const Fragment<kTokenParts>& lower_token,
                                           const Fragment<kExpertParts>& expert) {
  constexpr DType kPart = kInput == DType::kF16 && kWeight == DType::kF16 ? DType::kF16 : DType::kBF16;
#pragma unroll
  for (int i = 0; i < kTokenParts; ++i) {
#pragma unroll
    for (int j = 0; j < kExpertParts; ++j) {
      if (i + j > 2) continue;
      const uint4& upper = upper_token.parts[i];
      const uint4& lower = lower_token.parts[i];
      const uint4& weight = expert.parts[j];
      arch::mma<kPart>(sums, {upper.x, lower.x, upper.y, lower.y}, {weight.x, weight.y});
      arch::mma<kPart>(sums, {upper.z, lower.z, upper.w, lower.w}, {weight.z, weight.w});
    }
  }
}

}  // namespace moiety::cuda
