// The consumer warps, which run the mainloop and the epilogue of each work. Weights are the MMA's M side and tokens its
// N side, so a tile with few tokens wastes little of the tensor cores.
#pragma once

#include "backends/cuda/experts/grouped/epilogue.cuh"
#include "backends/cuda/experts/grouped/nan_guard.cuh"
#include "backends/cuda/experts/grouped/queues.cuh"
#include "backends/cuda/gemm/mainloop_dequant.cuh"

namespace moiety::cuda {

template <class Shape, DType Type, class Mainloop>
class Consumer {
 public:
  __device__ Consumer(const ExpertsParams& params, Queues& queues, const TokenScales<Shape>& token_scales,
                      Pipeline<Shape> pipeline, EpilogueBuffers<Shape>& buffers, int warp)
      : params_(params),
        queues_(queues),
        token_scales_(token_scales),
        pipeline_(pipeline),
        epilogue_(params, buffers, warp),
        warp_(warp) {}

  __device__ __forceinline__ void run() {
    queues_.for_each_work([&](const Work& work, Cursor<Queues::kWorks> at) __attribute__((always_inline)) {
      if (work.kind == WorkKind::kShrink) {
        run_shrink(work);
      } else {
        run_gemm(work, at.index);
      }
      queues_.stored[at.index].arrive_as_warp();
    });
  }

 private:
  __device__ __forceinline__ static KRange uniform(KRange range) {
    return {first_lane(range.k_tiles), first_lane(range.stage_k_tiles)};
  }

  // Warp i shrinks rank chunk i. The warps that issue one MMA together take only the tokens of their own chunks. If one
  // of them has no chunk, it multiplies whatever lies in the stage there, and the epilogue stores nothing of it.
  __device__ __forceinline__ void run_shrink(const Work& work) {
    const int rank_chunks = first_lane(work.rank_chunks);
    const int first_rank_chunk = warp_ / Mainloop::kWarpsTogether * Mainloop::kWarpsTogether;
    if (first_rank_chunk >= rank_chunks) return pass_over(work.base);
    const int last_rank_chunk = min(first_rank_chunk + Mainloop::kWarpsTogether, rank_chunks) - 1;
    const int first_row =
        first_lane(work.chunks_to_shrink[first_rank_chunk].low / Shape::kWidthStep * Shape::kWidthStep);
    const int rows = first_lane(work.chunks_to_shrink[last_rank_chunk].high - first_row);
    Mainloop::template run_16bit<1>({.range = uniform(work.base),
                                     .weight_offset = warp_ / 4 * 4 * kChunkTileBytes,
                                     .weight_pitch = shrink_k_tile_bytes<Shape>(rank_chunks),
                                     .token_pitch = first_lane(work.token_pitch),
                                     .first_row = first_row,
                                     .rows = rows},
                                    pipeline_, acc_);
    epilogue_.finish_shrink(acc_, work, first_row, rows);
  }

  __device__ __forceinline__ void run_gemm(const Work& work, int entry) {
    const int warpgroups = first_lane(work.warpgroups);
    if (warp_ / 4 >= warpgroups) {
      pass_over(work.base);
      if (work.expand.k_tiles > 0) pass_over(work.expand);
      return;
    }
    const int rows = first_lane(work.rows);
    const bool quantized = Shape::kTakesQuantized && first_lane(work.quantized) != 0;
    if constexpr (Shape::kTakesQuantized) {
      if (quantized) multiply_quantized(work, entry, rows);
    }
    // Plain weights are padded with zeros to whole stages, so the base GEMM and the expand run as one mainloop. An
    // expand that NanGuard must check runs after it, a stage at a time.
    const KRange expand = uniform(work.expand);
    int unguarded = first_lane(work.guards_nan) != 0 ? expand.k_tiles : 0;  // k-tiles that are yet to be checked
    MainloopArgs args{
        .range = {(quantized ? 0 : first_lane(work.base.k_tiles)) + expand.k_tiles - unguarded, expand.stage_k_tiles},
        .weight_offset = warp_ / 4 * Shape::kWarpgroupTileBytes,
        .weight_pitch = warpgroups * Shape::kWarpgroupTileBytes,
        .token_pitch = first_lane(work.token_pitch),
        .rows = rows,
        .accumulates = quantized};
#pragma unroll 1
    while (true) {
      if (args.range.k_tiles > 0) Mainloop::template run_16bit<Shape::kMTiles>(args, pipeline_, acc_);
      if (unguarded == 0) break;
      args.range.k_tiles = min(unguarded, args.range.stage_k_tiles);
      args.accumulates = true;
      guard_next_stage(work, args, unguarded);
      unguarded -= args.range.k_tiles;
    }
    epilogue_.finish_gemm(acc_, work, rows);
  }

  __device__ __forceinline__ void guard_next_stage(const Work& work, const MainloopArgs& args, int k_tiles_left) {
    pipeline_.wait_until_full();
    const NanGuard<Shape, Type> guard(pipeline_.data() + args.weight_offset, args.weight_pitch, warp_);
    if (!guard.is_finite(args.range.k_tiles)) {
      const GemmParams& gemm = work.gemm(params_);
      const RankChunk* rank_chunks = gemm.rank_chunks + std::int64_t{work.first_row} * gemm.rank_chunks_per_row;
      guard.quarantine(args.range.k_tiles, rank_chunks + (work.expand.k_tiles - k_tiles_left) * kRankChunksPerKTile,
                       acc_);
    }
    // Each warp has checked, and perhaps rewritten, only its own rows. The four warps issue one wgmma over all their
    // rows, or read each other's if they are transposed, so none may start before the others have finished.
    if constexpr (Mainloop::kWarpsTogether > 1 || Shape::kTransposed) arch::sync_threads(1 + warp_ / 4, 4 * kWarpSize);
  }

  /// An empty barrier counts every consumer warp, so a warp that has no share of a work must still release its stages.
  __device__ __forceinline__ void pass_over(KRange range) {
    pipeline_.consume(uniform(range), [](int /*k_tiles*/) {});
  }

  __device__ __forceinline__ void multiply_quantized(const Work& work, int entry, int rows) {
    const GemmParams& gemm = params_.sets[first_lane(work.set)].gemms[first_lane(work.phase)];
    const QuantizedMainloopArgs args{uniform(work.base), first_lane(work.token_pitch), rows, warp_};
    if constexpr (Shape::kFp8Tokens) {
      Mainloop::run_fp8(gemm, work, token_scales_.of(entry, work), args, pipeline_, acc_);
    } else {
      run_dequant_mainloop<Shape, Type, Mainloop>(gemm.packed, work.expert, args, pipeline_, acc_);
    }
  }

  const ExpertsParams& params_;
  Queues& queues_;
  const TokenScales<Shape>& token_scales_;
  Pipeline<Shape> pipeline_;
  Epilogue<Shape, Type> epilogue_;
  const int warp_;
  Accumulators<Shape> acc_{};
};

}  // namespace moiety::cuda
