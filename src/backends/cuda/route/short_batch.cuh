// W x for decode, where latency is all: a block has 16 tokens and 8 experts, and each of its warps one split of K,
// loaded straight into registers. It also serves any batch whose strides or alignment rule out wide loads.
#pragma once

#include <type_traits>

#include "backends/cuda/route/launches.hpp"
#include "backends/cuda/route/split_k.cuh"
#include "backends/cuda/runtime/launch.cuh"
#include "backends/cuda/runtime/warm_icache.cuh"
#include "backends/cuda/runtime/with_type.cuh"

namespace moiety::cuda {

inline constexpr int kShortBatchThreads = kSplits * kWarpSize;

/// `threads` threads share the work.
__device__ __forceinline__ void prefetch_span(const void* address, std::int64_t bytes, int thread, int threads) {
  constexpr int kFetchBytes = 64;
#pragma unroll 1
  for (int at = thread * kFetchBytes; at < bytes; at += threads * kFetchBytes) {
    prefetch_to_l2(static_cast<const char*>(address) + at);
  }
}

// Zeros from `end` on.
template <DType kType, bool kPacked>
__device__ __forceinline__ Stored<kType> load_stored(const Row& row, int column, int end) {
  using Bits = std::conditional_t<kType == DType::kF32, std::uint32_t, std::uint16_t>;
  const auto* elements = static_cast<const Bits*>(row.data);
  if constexpr (kPacked) {
    return column < end ? *reinterpret_cast<const Stored<kType>*>(elements + column) : Stored<kType>{};
  } else {
    struct {
      Bits values[8];
    } gathered;
#pragma unroll
    for (int i = 0; i < 8; ++i) gathered.values[i] = column + i < end ? elements[(column + i) * row.stride] : 0;
    return bits_as<Stored<kType>>(gathered);
  }
}

template <DType kInput, DType kWeight, bool kPacked>
__device__ __forceinline__ void sum_split(float (&sums)[4], const LogitsParams& params, std::int64_t first_token,
                                          int first_expert, bool live) {
  constexpr int kInFlight = !kPacked ? 1 : kInput == DType::kF32 ? 2 : 4;
  const int begin = warp_index() * split_columns(params.hidden);
  const int end = min(begin + split_columns(params.hidden), round_up(params.hidden, kTileColumns));
  const std::int64_t token = first_token + fragment_row();
  const int expert = first_expert + fragment_row();
  const Row upper_row(params.input, token);
  const Row lower_row(params.input, token + 8);
  const Row expert_row(params.weight, expert);
  const int data_end = live ? min(end, params.hidden) : 0;
  const int upper_end = token < params.input.rows ? data_end : 0;
  const int lower_end = token + 8 < params.input.rows ? data_end : 0;
  const int expert_end = expert < params.experts ? data_end : 0;

#pragma unroll 1
  for (int first = begin; first < end; first += kInFlight * kMmaColumns) {
    Stored<kInput> upper[kInFlight];
    Stored<kInput> lower[kInFlight];
    Stored<kWeight> weight[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int column = first + i * kMmaColumns + fragment_column();
      weight[i] = load_stored<kWeight, kPacked>(expert_row, column, expert_end);
      upper[i] = load_stored<kInput, kPacked>(upper_row, column, upper_end);
      lower[i] = load_stored<kInput, kPacked>(lower_row, column, lower_end);
    }
    // Columns past the split's end were loaded as zeros, and change no bit.
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      accumulate<kInput, kWeight>(sums, fragment_of<kInput, kWeight>(upper[i]), fragment_of<kInput, kWeight>(lower[i]),
                                  fragment_of<kWeight, kInput>(weight[i]));
    }
  }
}

__device__ __forceinline__ void multiply_short_batch(const LogitsParams& params, unsigned tile, bool packed) {
  constexpr int kOutputs = kMmaTokens * kMmaExperts;
  __shared__ float split_sums[kSplits][kOutputs];
  const unsigned expert_tiles = ceil_div(params.experts, kMmaExperts);
  const int first_expert = static_cast<int>(tile % expert_tiles) * kMmaExperts;
  const std::int64_t first_token = std::int64_t{tile / expert_tiles} * kMmaTokens;
  const auto thread = static_cast<int>(threadIdx.x);

  constexpr int kThreadsPerExpert = kShortBatchThreads / kMmaExperts;
  if (const int expert = first_expert + thread / kThreadsPerExpert;
      packed && first_token == 0 && expert < params.experts) {
    prefetch_span(Row(params.weight, expert).data, params.hidden * size_of(params.weight.dtype),
                  thread % kThreadsPerExpert, kThreadsPerExpert);
  }

  warm_icache_then_run(params.input.rows <= kMmaTokens, [&](bool live) {
    float sums[4] = {};
    with_float_type(params.input.dtype, [&](auto input) {
      with_float_type(params.weight.dtype, [&](auto weight) {
        constexpr DType kInput = decltype(input)::value;
        constexpr DType kWeight = decltype(weight)::value;
        if (packed) {
          sum_split<kInput, kWeight, true>(sums, params, first_token, first_expert, live);
        } else {
          sum_split<kInput, kWeight, false>(sums, params, first_token, first_expert, live);
        }
      });
    });
#pragma unroll
    for (int i = 0; i < 4; ++i) split_sums[warp_index()][sum_token(i) * kMmaExperts + sum_expert(i)] = sums[i];
    __syncthreads();

    const std::int64_t token = first_token + thread / kMmaExperts;
    const int expert = first_expert + thread % kMmaExperts;
    if (thread >= kOutputs) return;
    float total = 0;
#pragma unroll
    for (int split = 0; split < kSplits; ++split) total += split_sums[split][thread];
    if (live && token < params.input.rows && expert < params.experts)
      params.scratch.raw_logits[token * params.experts + expert] = total;
  });
}

}  // namespace moiety::cuda
