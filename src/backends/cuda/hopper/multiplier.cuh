// The warpgroups that multiply. Weights are wgmma's M side and tokens its N side, so a tile pays for its own tokens
// only, and every width sums over K in the same order.
#pragma once

#include "backends/cuda/hopper/fp8_steps.cuh"
#include "backends/cuda/hopper/packed_steps.cuh"
#include "backends/cuda/hopper/wgmma.cuh"
#include "backends/cuda/pipeline/epilogue.cuh"
#include "backends/cuda/pipeline/stages.cuh"

namespace moiety::cuda {

template <class Shape, DType Type>
class Multiplier {
 public:
  __device__ Multiplier(const Job& job, Queues& queues, Stages<Shape>& stages, RingBarriers<Shape::kStages>& ring,
                        Staging<Shape>& staging, int warp)
      : job_(job), queues_(queues), stages_(stages), ring_(ring), epilogue_(job, staging, warp), warp_(warp) {}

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
    run_steps<1>(first_lane(work.depth_steps), first_row, rows, false);
    epilogue_.finish_shrink(sums_, work, first_row, rows);
  }

  __device__ __forceinline__ void multiply(const Work& work) {
    const int rows = first_lane(work.rows);
    const bool packed = Shape::kReadsRecords && first_lane(work.reads_records) != 0;
    if constexpr (Shape::kReadsRecords) {
      if (packed) multiply_records(work, rows);
    }
    const int steps = first_lane((packed ? 0 : work.depth_steps) + work.expand_steps);
    if (!packed || steps > 0) run_steps<Shape::kBlocks>(steps, 0, rows, packed);
    epilogue_.finish_multiply(sums_, work, rows);
  }

  __device__ __forceinline__ void multiply_records(const Work& work, int rows) {
    const Product& product = job_.banks[first_lane(work.bank)].products[first_lane(work.phase)];
    if constexpr (Shape::kFp8Tokens) {
      ptx::with_width<Shape::kTileRows, 16>(
          rows, [&](auto width) __attribute__((always_inline)) {
            run_fp8_steps<Shape, Type, width.value>(product, work, rows, warp_, stages_, ring_, at_, sums_);
          });
    } else {
      run_packed_steps<Shape, Type>(product.records, work.expert, rows, warp_, stages_, ring_, at_, sums_);
    }
  }

  /// Steps whose operands both lie in shared memory. Unless they `continue_sums`, the first overwrites them.
  template <int Blocks>
  __device__ __forceinline__ void run_steps(int steps, int first_row, int rows, bool continue_sums) {
    ptx::with_width<Shape::kTileRows>(
        rows, [&](auto width) __attribute__((always_inline)) {
          run_steps_of_width<Blocks, width.value>(steps, first_row, continue_sums);
        });
  }

  template <int Blocks, int N>
  __device__ __forceinline__ void run_steps_of_width(int steps, int first_row, bool continue_sums) {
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
#pragma unroll
        for (int block = 0; block < Blocks; ++block) {
          ptx::Wgmma<N>::template run<Type>(
              sums_.values[block], weights + ptx::descriptor_offset(k / 4 * Shape::kWeightRows + block * 64, k % 4),
              tokens + ptx::descriptor_offset(k / 4 * Shape::kTileRows, k % 4), k > 0 || step > 0 || continue_sums);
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

  const Job& job_;
  Queues& queues_;
  Stages<Shape>& stages_;
  RingBarriers<Shape::kStages>& ring_;
  Epilogue<Shape, Type> epilogue_;
  const int warp_;
  typename Stages<Shape>::At at_;
  Sums<Shape> sums_{};  // a work's first wgmma overwrites them
};

}  // namespace moiety::cuda
