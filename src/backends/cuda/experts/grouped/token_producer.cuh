// The warps that fill the token side of each stage, straight from where the rows lie.
#pragma once

#include "backends/cuda/experts/grouped/queues.cuh"
#include "backends/cuda/gemm/pipeline.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {

template <class Shape>
class TokenLoader {
 public:
  __device__ TokenLoader(const Job& job, Queues& queues, Stages<Shape> stages, int warp)
      : job_(job), queues_(queues), stages_(stages), lanes_(warp) {}

  __device__ __forceinline__ void run() {
    queues_.for_each_work([&](const Work& work, Cursor<Queues::kWorks> at) {
      gather_inputs(work);
      gather_shrunk(work);
      queues_.work_ring.empty[at.index].arrive_as_warp();
    });
    if (job_.follows_operands) wait_for_previous_kernel();
  }

 private:
  using Lanes = CopyLanes<Shape::kTokenWarps>;
  static constexpr int kRounds = ceil_div(Shape::kTileRows, Lanes::kRowsAtOnce);

  /// Waits for the tile's activations, or else for its shrinks. Returns whether the shrinks are done: one round trip to
  /// L2 reads both counters, which mostly saves a second wait.
  __device__ __forceinline__ bool wait_for(const Work& work, bool activations) const {
    const Progress& progress = job_.plan.progress[work.tile];
    const bool of_shrinks = lane_index() == 0;
    const int* counter = of_shrinks ? &progress.shrunk[work.phase] : &progress.activated;
    const int target =
        of_shrinks ? work.tile_shrinks : job_.banks[work.bank].products[kUpPhase].cuts[work.spread].parts;
    for (;; __nanosleep(32)) {
      const unsigned done = __ballot_sync(kAllLanes, ptx::load_acquire(counter) >= target);
      __syncwarp();
      if ((done & (activations ? 2 : 1)) != 0) return (done & 1) != 0;
    }
  }

  __device__ __forceinline__ void gather_inputs(const Work& work) {
    const Product& product = work.product(job_);
    const int rows = work.rows;
    const Operand& operand = product.operand;
    const bool replaced = Shape::kTakesQuantized && work.quantized && operand.rows != nullptr;
    const int* of_row = replaced ? operand.of_row : product.input_of_row;
    std::uint32_t sources[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const int row = work.first_row + min(lanes_.first_row + i * Lanes::kRowsAtOnce, rows - 1);
      sources[i] = of_row != nullptr ? of_row[row] : row;
    }
    const bool asks = work.notice_slice >= 0 && lanes_.first_row == 0 && lanes_.chunk == 0;
    if (!work.same_tile) shrunk_is_ready_ = product.follows_up && wait_for(work, true);
    if (replaced && job_.follows_operands) wait_for_previous_kernel();
    if (asks) queues_.wanted.arrive();
    const std::uint32_t pitch = replaced ? operand.pitch : product.input_pitch;
    const char* input = static_cast<const char*>(replaced ? operand.rows : product.input) + lanes_.chunk * 16;
    const int depth = replaced ? operand.depth : product.depth;
    const int token_pitch = work.token_pitch;
    stages_.for_each_step(work.base, [&](int first, int slices) {
      stages_.wait_until_empty();
      lanes_.copy_slices(slices, depth - first * kSliceDepth, [&](int slice, auto copy) {
        const char* from = input + (first + slice) * kSliceRowBytes;
        for_each_row(rows, stages_.tokens(slice, token_pitch), [&](int round, int /*row*/, std::uint32_t to) {
          copy(to, ptx::row_address(from, sources[round], pitch), true);
        });
      });
      stages_.full().arrive_after_copies();
    });
  }

  /// Calls copy(round, row, where it goes) for this thread's rows of a slice.
  template <class Copy>
  __device__ __forceinline__ void for_each_row(int rows, std::uint32_t tile, Copy copy) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int row = lanes_.first_row + round * Lanes::kRowsAtOnce;
      if (row < rows) copy(round, row, tile + lanes_.place(round * Lanes::kRowsAtOnce));
    }
  }

  // Rows of other adapters are written as zeros and not read, so a strip adds exactly nothing to them.
  __device__ __forceinline__ void gather_shrunk(const Work& work) {
    if (work.expand.slices == 0) return;
    if (!shrunk_is_ready_) shrunk_is_ready_ = wait_for(work, false);
    constexpr int kPitch = kStripRanks * 2;
    const int rows = work.rows;
    const std::int64_t block_pitch = std::int64_t{job_.banks[work.bank].rows} * kPitch;
    const char* first = static_cast<const char*>(work.product(job_).shrunk) +
                        std::int64_t{work.first_row + lanes_.first_row} * kPitch + lanes_.chunk % 2 * 16;
    queues_.for_each_expand_step(work.expand, strip_at_, [&](const StripSource* strips, int slices) {
      stages_.wait_until_empty();
      for_each_slice(slices, [&](int slice) {
        const StripSource strip = strips[slice * kStripsPerSlice + lanes_.chunk / 2];
        const char* from = first + strip.block * block_pitch;
        for_each_row(rows, stages_.tokens(slice, work.token_pitch), [&](int round, int row, std::uint32_t to) {
          ptx::copy16(to, from + round * Lanes::kRowsAtOnce * kPitch, strip.low <= row && row < strip.high);
        });
      });
      stages_.full().arrive_after_copies();
      stages_.advance();
    });
  }

  const Job& job_;
  Queues& queues_;
  Stages<Shape> stages_;
  const Lanes lanes_;
  bool shrunk_is_ready_ = false;
  Cursor<Queues::kStripBatches> strip_at_;
};

}  // namespace moiety::cuda
