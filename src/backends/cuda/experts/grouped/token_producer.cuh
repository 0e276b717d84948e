// The producer warps that fill the token side of each stage. They gather each row from where it lies, so no permuted
// copy of the batch is ever made. They are the only warps that wait for other blocks.
#pragma once

#include "backends/cuda/experts/grouped/queues.cuh"
#include "backends/cuda/gemm/pipeline.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {

template <class Shape>
class TokenProducer {
 public:
  __device__ TokenProducer(const ExpertsParams& params, Queues& queues, TokenScales<Shape>& token_scales,
                           Pipeline<Shape> pipeline, int warp)
      : params_(params), queues_(queues), token_scales_(token_scales), pipeline_(pipeline), lanes_(warp) {}

  __device__ __forceinline__ void run() {
    queues_.for_each_work([&](const Work& work, Cursor<Queues::kWorks> at) {
      gather_inputs(work, at.index);
      gather_shrunk(work);
      queues_.work_ring.empty[at.index].arrive_as_warp();
    });
    // A block must not end before the previous kernel has (see launch.cuh), even if it had no work.
    if (params_.follows_transform) wait_for_previous_kernel();
  }

 private:
  using Lanes = CopyLanes<Shape::kTokenWarps>;
  static constexpr int kRounds = ceil_div(Shape::kTileRows, Lanes::kRowsAtOnce);

  /// Polls until the tile's activations are complete, or else its shrinks, and returns whether the shrinks are. Lane 0
  /// reads the count of shrinks and the other lanes the count of activations, in one round trip to L2, which mostly
  /// saves a second wait. Each load is an acquire that pairs with a publisher's release, and the __syncwarp passes that
  /// order on to the lanes that read the other counter.
  __device__ __forceinline__ bool wait_for(const Work& work, bool activations) const {
    const Progress& progress = params_.plan.progress[work.tile];
    const bool of_shrinks = lane_index() == 0;
    const int* counter = of_shrinks ? &progress.shrunk[work.phase] : &progress.activated;
    const int target = of_shrinks ? work.tile_shrinks : params_.sets[work.set].gemms[kUpPhase].cuts[work.spread].parts;
    for (;; __nanosleep(32)) {
      const unsigned done = __ballot_sync(kAllLanes, arch::load_acquire(counter) >= target);
      __syncwarp();
      if ((done & (activations ? 2 : 1)) != 0) return (done & 1) != 0;
    }
  }

  __device__ __forceinline__ void gather_inputs(const Work& work, int entry) {
    const GemmParams& gemm = work.gemm(params_);
    const int rows = work.rows;
    const TransformedInput& transformed = gemm.transformed;
    const bool replaced = Shape::kTakesQuantized && work.quantized && transformed.rows != nullptr;
    const int* of_row = replaced ? transformed.of_row : gemm.input_of_row;
    // Each row's place, in runs of 16 bytes. A wide multiplication for each copy would hold the tensor cores up.
    const std::uint32_t pitch = (replaced ? transformed.pitch : gemm.input_pitch) / 16;
    std::uint32_t sources[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const int row = work.first_row + min(lanes_.first_row + i * Lanes::kRowsAtOnce, rows - 1);
      sources[i] = (of_row != nullptr ? of_row[row] : row) * pitch;
    }
    const bool asks = work.claim_k_tile >= 0 && lanes_.first_row == 0 && lanes_.chunk == 0;
    if (!work.same_tile) shrunk_is_ready_ = gemm.follows_up && wait_for(work, true);
    // The previous kernel writes the transformed rows, and the block has not yet waited for it.
    if (replaced && params_.follows_transform) wait_for_previous_kernel();
    if (asks) queues_.claim_next.arrive();
    if (const int run = lanes_.first_row * 8 + lanes_.chunk;
        Shape::kFp8Tokens && replaced && run < TokenScales<Shape>::kRuns) {
      arch::copy16(arch::shared_address(&token_scales_.runs[entry][run]),
                   transformed.scale_of_row + (work.first_row / 4 + run) * 4);
    }
    const char* input = static_cast<const char*>(replaced ? transformed.rows : gemm.input) + lanes_.chunk * 16;
    const int k = replaced ? transformed.k : gemm.k;
    const int token_pitch = work.token_pitch;
    pipeline_.for_each_stage(work.base, [&](int first, int k_tiles) {
      pipeline_.wait_until_empty();
      lanes_.copy_k_tiles(k_tiles, k - first * kTileK, [&](int k_tile, auto copy) {
        const char* from = input + (first + k_tile) * kSmemRowBytes;
        for_each_row(rows, pipeline_.tokens(k_tile, token_pitch), [&](int round, int /*row*/, std::uint32_t to) {
          copy(to, reinterpret_cast<const uint4*>(from) + sources[round], true);
        });
      });
      pipeline_.full().arrive_after_copies();
    });
  }

  /// Calls copy(round, row, where it goes) for this thread's rows of a k-tile.
  template <class Copy>
  __device__ __forceinline__ void for_each_row(int rows, std::uint32_t tile, Copy copy) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int row = lanes_.first_row + round * Lanes::kRowsAtOnce;
      if (row < rows) copy(round, row, tile + lanes_.place(round * Lanes::kRowsAtOnce));
    }
  }

  // Fills the stages of an expand. For each rank chunk, the rows of other adapters are written as zeros and not read,
  // so the chunk adds exactly nothing to them.
  __device__ __forceinline__ void gather_shrunk(const Work& work) {
    if (work.expand.k_tiles == 0) return;
    if (!shrunk_is_ready_) shrunk_is_ready_ = wait_for(work, false);
    constexpr int kPitch = kChunkRanks * 2;
    const int rows = work.rows;
    const std::int64_t plane_pitch = std::int64_t{params_.sets[work.set].rows} * kPitch;
    const char* first = static_cast<const char*>(work.gemm(params_).shrunk) +
                        std::int64_t{work.first_row + lanes_.first_row} * kPitch + lanes_.chunk % 2 * 16;
    queues_.for_each_expand_stage(work.expand, rank_chunk_at_, [&](const RankChunkSource* rank_chunks, int k_tiles) {
      pipeline_.wait_until_empty();
      for_each_k_tile(k_tiles, [&](int k_tile) {
        const RankChunkSource rank_chunk = rank_chunks[k_tile * kRankChunksPerKTile + lanes_.chunk / 2];
        const char* from = first + rank_chunk.plane * plane_pitch;
        for_each_row(rows, pipeline_.tokens(k_tile, work.token_pitch), [&](int round, int row, std::uint32_t to) {
          arch::copy16(to, from + round * Lanes::kRowsAtOnce * kPitch, rank_chunk.low <= row && row < rank_chunk.high);
        });
      });
      pipeline_.full().arrive_after_copies();
      pipeline_.advance();
    });
  }

  const ExpertsParams& params_;
  Queues& queues_;
  TokenScales<Shape>& token_scales_;
  Pipeline<Shape> pipeline_;
  const Lanes lanes_;
  bool shrunk_is_ready_ = false;
  Cursor<Queues::kRankChunkLists> rank_chunk_at_;
};

}  // namespace moiety::cuda
