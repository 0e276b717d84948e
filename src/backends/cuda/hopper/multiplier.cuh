// The warpgroups that multiply. Weights are wgmma's M side and tokens its N side, so a tile pays for its own tokens
// only, and every width sums over K in the same order.
#pragma once

#include "backends/cuda/hopper/ptx.cuh"
#include "backends/cuda/hopper/wgmma.cuh"
#include "backends/cuda/pipeline/epilogue.cuh"
#include "backends/cuda/pipeline/stages.cuh"

namespace moiety::cuda {

template <class Shape, DType Type>
class Multiplier {
 public:
  __device__ Multiplier(const Job& job, Queues& queues, Stages<Shape>& stages, RingBarriers<Shape::kStages>& ring,
                        Staging<Shape>& staging, int warp)
      : queues_(queues), stages_(stages), ring_(ring), epilogue_(job, staging, warp), warp_(warp) {}

  __device__ __forceinline__ void run() {
    queues_.for_each_work([&](const Work& work, Cursor<Queues::kWorks> at) __attribute__((always_inline)) {
      if (work.kind == WorkKind::kShrink) {
        shrink(work);
      } else {
        multiply(work);
      }
      queues_.stored[at.index].arrive_as_warp();
    });
  }

 private:
  // A warp has one strip, and a warpgroup multiplies only the rows of its four.
  __device__ __forceinline__ void shrink(const Work& work) {
    const int first_strip = min(warp_ / 4 * 4, work.strips - 1);
    const int last_strip = min(warp_ / 4 * 4 + 3, work.strips - 1);
    const int first_row = first_lane(work.shrunk_strips[first_strip].low / 8 * 8);
    const int rows = first_lane(work.shrunk_strips[last_strip].high - first_row);
    run_steps<1, 8, Shape::kTileRows>(first_lane(work.depth_steps), first_row, rows);
    epilogue_.finish_shrink(sums_, work, first_row, rows);
  }

  __device__ __forceinline__ void multiply(const Work& work) {
    const int rows = first_lane(work.rows);
    run_steps<Shape::kBlocks, 8, Shape::kTileRows>(first_lane(work.depth_steps + work.expand_steps), 0, rows);
    epilogue_.finish_multiply(sums_, work, rows);
  }

  /// Picks the narrowest wgmma in [Low, High] that holds `rows`. Columns beyond them hold junk and are not stored.
  template <int Blocks, int Low, int High>
  __device__ __forceinline__ void run_steps(int steps, int first_row, int rows) {
    if constexpr (Low == High) {
      run_steps<Blocks, Low>(steps, first_row);
    } else {
      constexpr int kMiddle = (Low + High) / 16 * 8;
      if (rows <= kMiddle) {
        run_steps<Blocks, Low, kMiddle>(steps, first_row, rows);
      } else {
        run_steps<Blocks, kMiddle + 8, High>(steps, first_row, rows);
      }
    }
  }

  template <int Blocks, int N>
  __device__ __forceinline__ void run_steps(int steps, int first_row) {
    const auto pin = [&] {
#pragma unroll
      for (int block = 0; block < Blocks; ++block) ptx::pin<N / 2>(sums_.values[block]);
    };
    const auto release = [&](int stage) {
      if (lane_index() == 0) ring_.empty[stage].arrive();
    };
    int previous = 0;
    pin();
    __builtin_assume(steps > 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at_.advance()) {
      const std::uint64_t weights =
          ptx::descriptor(stages_.weights(at_, 0) + warp_ / 4 * Shape::kGroupRows * ptx::kRowBytes);
      const std::uint64_t tokens = ptx::descriptor(stages_.tokens(at_, 0) + first_row * ptx::kRowBytes);
      ring_.wait_until_full(at_);
      ptx::fence_async_proxy();
      ptx::wgmma_fence();
#pragma unroll
      for (int k = 0; k < 4 * Shape::kSlices; ++k) {
        // A descriptor counts in units of 16 bytes.
        const auto offset = [&](int row) { return row * ptx::kRowBytes / 16 + k % 4 * 2; };
#pragma unroll
        for (int block = 0; block < Blocks; ++block) {
          ptx::Wgmma<N>::template run<Type>(sums_.values[block],
                                            weights + offset(k / 4 * Shape::kWeightRows + block * 64),
                                            tokens + offset(k / 4 * Shape::kTileRows), k > 0 || step > 0);
        }
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (step > 0) release(previous);
      previous = at_.index;
    }
    ptx::wgmma_wait<0>();
    pin();
    release(previous);
  }

  Queues& queues_;
  Stages<Shape>& stages_;
  RingBarriers<Shape::kStages>& ring_;
  Epilogue<Shape, Type> epilogue_;
  const int warp_;
  typename Stages<Shape>::At at_;
  Sums<Shape> sums_{};  // a work's first wgmma overwrites them
};

}  // namespace moiety::cuda
