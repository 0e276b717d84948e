// The fused product's consumer warps. Tokens are the MMA's M side, so a warp has sixteen tokens by all of a tile's
// columns. Lane 4 g + q holds tokens g and g + 8, and of every eight columns 2 q and the next.
#pragma once

#include "backends/cuda/arch/sm90.cuh"
#include "backends/cuda/arch/wgmma.cuh"
#include "backends/cuda/linear/fused/stages.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {

template <DType Type, int kColumns>
class ProductConsumer {
 public:
  __device__ __forceinline__ ProductConsumer(const ProductParams& params, StageCursor stage)
      : params_(params), stage_(stage), warp_(first_lane(warp_index()) - kProducerWarps) {}

  /// For the narrow kernel, which stores from its registers.
  __device__ __forceinline__ void run() {
    compute_tiles([&](const OutputTile& tile) __attribute__((always_inline)) { store_directly(tile); });
  }

  /// For the wide kernel, whose stores go on while it multiplies the next tile.
  __device__ __forceinline__ void run(const OutputMaps& maps, std::uint32_t buffers) {
    std::uint32_t buffer = buffers + warp_ * 2 * kBufferBytes;
    int turn = 0;
    compute_tiles([&](const OutputTile& tile)
                      __attribute__((always_inline)) { store_by_tma(tile, maps.of[tile.output], buffer, turn); });
    arch::wait_for_stores<0>();
  }

 private:
  static constexpr int kBufferBytes = kStoreTokens * kSmemRowBytes;
  static_assert(kMostTileTokens / kStoreTokens * 2 * kBufferBytes == kStoreBufferBytes);

  template <class Store>
  __device__ __forceinline__ void compute_tiles(Store store) {
    for_each_tile(
        params_, [&](const OutputTile& tile) __attribute__((always_inline)) {
          start_from_bias(tile);
          multiply();
          wait_for_previous_kernel();
          store(tile);
        });
  }

  // Adding zero turns -0 into 0, which the zeros of other tokens' expands would otherwise do only in some batches.
  __device__ __forceinline__ void start_from_bias(const OutputTile& tile) {
    const ProductOutput& output = params_.outputs[tile.output];
#pragma unroll
    for (float& sum : sums_) sum = 0;
    if (!output.bias) return;
    float loaded[ceil_div(kColumns, kWarpSize)];
#pragma unroll
    for (int i = 0; i * kWarpSize < kColumns; ++i) {
      loaded[i] =
          __fadd_rn(output.bias.value(min(tile.first_column + i * kWarpSize + lane_index(), output.columns - 1)), 0);
    }
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const int eight = i / 2;
      const float bias = __shfl_sync(kAllLanes, loaded[eight / 4], eight % 4 * 8 + lane_index() % 4 * 2 + i % 2);
      sums_[4 * eight + i % 2] = sums_[4 * eight + 2 + i % 2] = bias;
    }
  }

  // One stage's wgmma stay in flight while the warp waits for the next, so each stage is released one turn late.
  __device__ __forceinline__ void multiply() {
    arch::Barrier* held = nullptr;
    bool ends_tile = false;
    arch::pin<kColumns / 2>(sums_);
    do {
      std::uint64_t tokens = arch::descriptor(stage_.tokens(0) + warp_ / 4 * kWarpgroupTokens * kSmemRowBytes);
      std::uint64_t weights = arch::descriptor(stage_.weights(0));
      stage_.wait_until_full();
      const StageLabel label = stage_.label();
      const int k_tiles = first_lane(label.k_tiles);
      ends_tile = first_lane(label.ends_tile) != 0;
      if (k_tiles == 0) {
        stage_.empty().arrive_as_warp();
        stage_.advance();
        break;
      }
      if (label.needs_fence) arch::fence_async_proxy();
      for_each_k_tile(
          k_tiles, [&](int) __attribute__((always_inline)) {
            arch::wgmma_fence();
#pragma unroll
            for (int k = 0; k < 4; ++k) {
              const int offset = arch::descriptor_offset(0, k);
              arch::Wgmma<kColumns>::template run<Type>(sums_, tokens + offset, weights + offset, true);
            }
            arch::wgmma_commit();
            tokens += stage_.token_pitch() / 16;
            weights += kColumns * kSmemRowBytes / 16;
          });
      arch::wgmma_wait<1>();
      if (held != nullptr && lane_index() == 0) held->arrive();
      held = &stage_.empty();
      stage_.advance();
    } while (!ends_tile);
    arch::wgmma_wait<0>();
    arch::pin<kColumns / 2>(sums_);
    if (lane_index() == 0) held->arrive();
  }

  __device__ __forceinline__ std::uint32_t packed(int pair) const {
    return arch::pack<Type>(sums_[2 * pair], sums_[2 * pair + 1]);
  }

  __device__ __forceinline__ void store_directly(const OutputTile& tile) const {
    const ProductOutput& output = params_.outputs[tile.output];
    const int rows = min(params_.tiling.tile.tokens, params_.tokens - tile.first_token);
    const int columns = output.columns - tile.first_column;
    const int own_column = lane_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = warp_ * 16 + half * 8 + lane_index() / 4;
      if (row >= rows) break;
      const std::int64_t first = output.values.offset(tile.first_token + row, tile.first_column + own_column);
      if (output.packed) {
        auto* to = static_cast<std::uint32_t*>(output.values.data) + first / 2;
#pragma unroll
        for (int eight = 0; eight < kColumns / 8; ++eight) {
          if (8 * eight < columns) to[4 * eight] = packed(2 * eight + half);
        }
        continue;
      }
#pragma unroll
      for (int i = 0; i < kColumns / 4; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (own_column + column >= columns) break;
        store_float(output.values.data, output.values.dtype, first + column * output.values.column_stride,
                    sums_[i / 2 * 4 + 2 * half + i % 2]);
      }
    }
  }

  // TMA leaves out what lies past the output's edges.
  __device__ __forceinline__ void store_by_tma(const OutputTile& tile, const CUtensorMap& map, std::uint32_t buffers,
                                               int& turn) const {
    const int first_token = tile.first_token + warp_ * kStoreTokens;
    if (first_token >= params_.tokens) return;
    const int columns = params_.outputs[tile.output].columns - tile.first_column;
#pragma unroll
    for (int first = 0; first < kColumns; first += kTileK, turn ^= 1) {
      if (first >= columns) break;
      const std::uint32_t buffer = buffers + turn * kBufferBytes;
      if (lane_index() == 0) arch::wait_for_stores<1>();
      __syncwarp();
#pragma unroll
      for (int sixteen = 0; sixteen < kTileK / 16; ++sixteen) {
        const int pair = first / 4 + 4 * sixteen;
        arch::store_matrices(buffer + swizzled(lane_index() % 16, 2 * sixteen + lane_index() / 16),
                             {packed(pair), packed(pair + 1), packed(pair + 2), packed(pair + 3)});
      }
      arch::fence_async_proxy();
      __syncwarp();
      if (lane_index() == 0) arch::tma_store(map, buffer, tile.first_column + first, first_token, 0);
    }
  }

  const ProductParams& params_;
  StageCursor stage_;
  const int warp_;
  float sums_[kColumns / 2];
};

}  // namespace moiety::cuda
