// The pipeline between producer and consumer warps: a ring of stages in shared memory, each with a few k-tiles.
#pragma once

#include "backends/cuda/gemm/ring.cuh"
#include "backends/cuda/gemm/work.cuh"

namespace moiety::cuda {

/// The offset of a 16-byte chunk in a k-tile, whose rows are 128 bytes along K. This is TMA's 128-byte swizzle, which
/// avoids bank conflicts.
__device__ __forceinline__ std::uint32_t swizzled(int row, int chunk) {
  return row * kSmemRowBytes + (chunk ^ (row & 7)) * 16;
}

/// One warp's position in the pipeline. Producers wait until a stage is empty, fill it, and arrive at its full barrier.
/// Consumers wait until it is full, read it, and arrive at its empty barrier. Every warp visits every stage, in the
/// same order, so each can keep its position in its own registers.
///
/// A stage holds k-tiles of weights from its start upwards, and k-tiles of tokens from its end downwards. So each kind
/// of work can divide it in its own way.
template <class Shape>
class Pipeline {
 public:
  __device__ __forceinline__ Pipeline(const StageSizes& sizes, RingBarriers<kMaxStages>& barriers, std::uint8_t* memory)
      : sizes_(sizes), barriers_(barriers), memory_(memory) {}

  /// In bytes, from the first stage.
  __device__ __forceinline__ std::uint32_t offset() const { return index_ * sizes_.bytes; }
  __device__ __forceinline__ std::uint8_t* data() const { return memory_ + index_ * sizes_.bytes; }
  __device__ __forceinline__ std::uint32_t weights() const { return arch::shared_address(data()); }
  __device__ __forceinline__ std::uint32_t tokens(int k_tile, int pitch) const {
    return weights() + sizes_.bytes - (k_tile + 1) * pitch;
  }

  __device__ __forceinline__ arch::Barrier& full() const { return barriers_.full[index_]; }
  __device__ __forceinline__ arch::Barrier& empty() const { return barriers_.empty[index_]; }
  __device__ __forceinline__ void wait_until_full() const { full().wait(parity_); }
  __device__ __forceinline__ void wait_until_empty() const { empty().wait(parity_ ^ 1); }

  __device__ __forceinline__ void advance() {
    if (++index_ == sizes_.count) {
      index_ = 0;
      parity_ ^= 1;
    }
  }

  /// Calls visit(first k-tile, k-tiles) for each stage of `range`, and advances after each.
  template <class Visit>
  __device__ __forceinline__ void for_each_stage(KRange range, Visit visit) {
    __builtin_assume(range.k_tiles > 0);
#pragma unroll 1
    for (int first = 0; first < range.k_tiles; first += range.stage_k_tiles, advance()) {
      visit(first, min(range.k_tiles - first, range.stage_k_tiles));
    }
  }

  /// For a consumer: waits for each stage, calls visit(k-tiles), and releases it. `visit` must finish its reads.
  template <class Visit>
  __device__ __forceinline__ void consume(KRange range, Visit visit) {
    for_each_stage(
        range, [&](int /*first*/, int k_tiles) __attribute__((always_inline)) {
          wait_until_full();
          visit(k_tiles);
          empty().arrive_as_warp();
        });
  }

 private:
  const StageSizes& sizes_;
  RingBarriers<kMaxStages>& barriers_;
  std::uint8_t* const memory_;
  int index_ = 0;
  int parity_ = 0;
};

template <int Stride = 1, class Visit>
__device__ __forceinline__ void for_each_k_tile(int k_tiles, Visit visit) {
  __builtin_assume(k_tiles > 0);
#pragma unroll 1
  for (int k_tile = 0; k_tile < k_tiles; k_tile += Stride) visit(k_tile);
}

/// How producer threads divide a k-tile: eight threads copy a row, 16 bytes each.
template <int Warps>
struct CopyLanes {
  static constexpr int kRowsAtOnce = Warps * kWarpSize / 8;
  int first_row;
  int chunk;

  __device__ explicit CopyLanes(int warp) : first_row(warp * 4 + lane_index() / 8), chunk(lane_index() % 8) {
    __builtin_assume(first_row >= 0 && first_row < kRowsAtOnce);
  }

  /// Where this thread writes in a tile, `rows` below its first row. `rows` is a multiple of kRowsAtOnce.
  __device__ __forceinline__ std::uint32_t place(int rows) const {
    return swizzled(first_row + rows % 8, chunk) + rows / 8 * 8 * kSmemRowBytes;
  }
  /// How much of this thread's chunk lies within the `elements` that remain of a row.
  __device__ __forceinline__ int bytes_of(int elements) const { return min(max(elements - chunk * 8, 0), 8) * 2; }

  /// Calls visit(k-tile, a function like arch::copy16) for `k_tiles` of rows that have `elements` left.
  template <int AtOnce = 1, class Visit>
  __device__ __forceinline__ void copy_k_tiles(int k_tiles, int elements, Visit visit) const {
    const auto copy_whole = [](std::uint32_t to, const void* from, bool wanted) { arch::copy16(to, from, wanted); };
    if (AtOnce > 1 && k_tiles % AtOnce == 0 && elements >= k_tiles * kTileK) {
      return for_each_k_tile<AtOnce>(k_tiles, [&](int first) {
#pragma unroll
        for (int i = 0; i < AtOnce; ++i) visit(first + i, copy_whole);
      });
    }
    for_each_k_tile(k_tiles, [&](int k_tile) {
      const int left = elements - k_tile * kTileK;
      if (left >= kTileK) {
        visit(k_tile, copy_whole);
      } else {
        visit(k_tile, [bytes = bytes_of(left)](std::uint32_t to, const void* from, bool wanted) {
          arch::copy_first(to, from, wanted ? bytes : 0);
        });
      }
    });
  }
};

}  // namespace moiety::cuda
