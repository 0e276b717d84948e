// From a warp's accumulators to a factor's gradient, whatever its dtype and strides.
#pragma once

#include "backends/cuda/arch/sm80.cuh"
#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/backward/factors.hpp"
#include "backends/cuda/runtime/with_type.cuh"

namespace moiety::cuda {

/// A lane's share of sixteen ranks by 64 features, as eight MMAs leave it.
struct ChunkSums {
  float values[FactorLaunch::kWarpFeatures / 8][4];
};

/// The sums pass through shared memory, so that each lane can store 16 bytes that lie side by side.
class GradientTile {
 public:
  static constexpr int kFeatures = FactorLaunch::kWarpFeatures;
  static constexpr int kBytes = kChunkRanks * kFeatures * sizeof(float);

  __device__ __forceinline__ GradientTile(void* room, const ChunkSums& sums) : values_(static_cast<float*>(room)) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kFeatures / 4; ++i) {
      const float* two = &sums.values[i / 2][i % 2 * 2];
      *reinterpret_cast<float2*>(&at(lane_index() / 4 + i % 2 * 8, i / 2 * 8 + lane_index() % 4 * 2)) = {two[0],
                                                                                                         two[1]};
    }
    __syncwarp();
  }

  __device__ __forceinline__ void store(const GradientChunk& chunk, int expert, int first_feature, int features,
                                        bool accumulates) const {
    with_float_type(chunk.dtype, [&](auto type) {
      char* to = static_cast<char*>(chunk.to) +
                 (expert * chunk.expert_stride + first_feature * chunk.feature_stride) * size_of(type.value);
      // A's gradient usually has its features side by side, and B's its ranks.
      if (chunk.rank_stride == 1) {
        store_runs<type.value, true>(chunk, to, features - first_feature, accumulates);
      } else {
        store_runs<type.value, false>(chunk, to, features - first_feature, accumulates);
      }
    });
  }

 private:
  /// The swizzle spreads the ranks over the banks, and keeps each eight features together.
  __device__ __forceinline__ float& at(int rank, int feature) const {
    return values_[rank * kFeatures + (feature ^ (rank % 8 * 8))];
  }

  template <DType Type, bool AlongRanks>
  __device__ __forceinline__ void store_runs(const GradientChunk& chunk, char* first, int features,
                                             bool accumulates) const {
    constexpr int kRun = sizeof(uint4) / size_of(Type);
    constexpr int kSide = AlongRanks ? kChunkRanks : kFeatures;
    const std::int64_t stride = AlongRanks ? 1 : chunk.feature_stride;
#pragma unroll 2
    for (int index = lane_index() * kRun; index < kChunkRanks * kFeatures; index += kWarpSize * kRun) {
      const int rank = AlongRanks ? index % kSide : index / kSide;
      const int feature = AlongRanks ? index / kSide : index % kSide;
      if (rank >= chunk.ranks || feature >= features) continue;
      const int left = AlongRanks ? chunk.ranks - rank : features - feature;
      const auto value = [&](int i) { return AlongRanks ? at(rank + i, feature) : (&at(rank, feature))[i]; };
      char* to = first + (rank * chunk.rank_stride + feature * chunk.feature_stride) * size_of(Type);
      if (left >= kRun && stride == 1 && reinterpret_cast<std::uintptr_t>(to) % sizeof(uint4) == 0) {
        uint4 run = accumulates ? *reinterpret_cast<uint4*>(to) : uint4{};
#pragma unroll
        for (int i = 0; i < kRun; ++i) store_float(&run, Type, i, load_float(&run, Type, i) + value(i));
        arch::store_streaming(to, run);
      } else {
#pragma unroll 1
        for (int i = 0; i < min(left, kRun); ++i) {
          store_float(to, Type, i * stride, (accumulates ? load_float(to, Type, i * stride) : 0) + value(i));
        }
      }
    }
  }

  float* const values_;
};

}  // namespace moiety::cuda
