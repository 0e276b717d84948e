// The producer warps that fill the weight side of each stage, with base weights, A or B. No work writes those, so these
// warps never wait for another block, and weights load while the token producers wait for their inputs.
#pragma once

#include "backends/cuda/experts/grouped/gradient_writer.cuh"
#include "backends/cuda/experts/grouped/queues.cuh"
#include "backends/cuda/gemm/copy_lora.cuh"
#include "backends/cuda/gemm/copy_transposed.cuh"
#include "backends/cuda/gemm/packed_tile_source.cuh"

namespace moiety::cuda {

template <class Shape>
class WeightProducer {
 public:
  __device__ WeightProducer(const ExpertsParams& params, Queues& queues, Pipeline<Shape> pipeline, int warp)
      : params_(params), queues_(queues), pipeline_(pipeline), lanes_(warp), warp_(warp) {}

  /// `copies` is a CopySm90 or a CopySm80.
  template <class Copies>
  __device__ __forceinline__ void run(const Copies& copies) {
    queues_.for_each_work([&](const Work& work, Cursor<Queues::kWorks> at) {
      const GemmParams& gemm = work.gemm(params_);
      if constexpr (Shape::kTransposed) {
        fill_transposed(work, copies);
      } else if (work.kind == WorkKind::kShrink) {
        fill_base(work, ACopier<Shape>(gemm, work, lanes_));
      } else {
        if (Shape::kTakesQuantized && !Shape::kFp8Tokens && work.quantized) {
          fill_base(work, copies.of_packed_tiles(PackedTileSource<Shape>(gemm.packed, work), work, warp_));
        } else {
          fill_base(work, copies.of_plain_weights(gemm, work, warp_));
        }
        fill_expand(work, [&](const RankChunkSource* rank_chunks, std::uint32_t to) {
          copy_b_rank_chunk<Shape>(rank_chunks[lanes_.chunk / 2], work.gemm(params_), work, lanes_, to);
        });
      }
      queues_.work_ring.empty[at.index].arrive_as_warp();
    });
  }

 private:
  // Shortly before the work id's last stage, it tells the scheduler to claim the next.
  template <class Fill>
  __device__ __forceinline__ void fill_base(const Work& work, Fill fill) {
    const int claim_k_tile = warp_ == 0 && lane_index() == 0 ? work.claim_k_tile : -1;
    pipeline_.for_each_stage(work.base, [&](int first, int k_tiles) {
      if (first == claim_k_tile) queues_.claim_next.arrive();
      pipeline_.wait_until_empty();
      fill(pipeline_, first, k_tiles);
    });
  }

  /// Calls copy(a k-tile's rank chunks, where it goes) for each k-tile of the expand.
  template <class Copy>
  __device__ __forceinline__ void fill_expand(const Work& work, Copy copy) {
    queues_.for_each_expand_stage(work.expand, rank_chunk_at_, [&](const RankChunkSource* rank_chunks, int k_tiles) {
      pipeline_.wait_until_empty();
      for_each_k_tile(k_tiles, [&](int k_tile) {
        copy(rank_chunks + k_tile * kRankChunksPerKTile,
             pipeline_.weights() + k_tile * work.warpgroups * Shape::kWarpgroupTileBytes);
      });
      pipeline_.full().arrive_after_copies();
      pipeline_.advance();
    });
  }

  template <class Copies>
  __device__ __forceinline__ void fill_transposed(const Work& work, const Copies& copies) {
    const TransposedCopier<Shape> copier(params_, work, lanes_);
    if (work.kind == WorkKind::kShrink) {
      const int k_tile_bytes = shrink_k_tile_bytes<Shape>(work.rank_chunks);
      fill_base(work, [&](const Pipeline<Shape>& pipeline, int first, int k_tiles) {
        for_each_k_tile(k_tiles,
                        [&](int k_tile) { copier.copy_b(first + k_tile, pipeline.weights() + k_tile * k_tile_bytes); });
        pipeline.full().arrive_after_copies();
      });
    } else {
      fill_base(work, copies.of_transposed_weights(params_, work, warp_));
      fill_expand(work, [&](const RankChunkSource* rank_chunks, std::uint32_t to) { copier.copy_a(rank_chunks, to); });
      prefetch_preactivations<Shape>(params_, work, warp_);
    }
  }

  const ExpertsParams& params_;
  Queues& queues_;
  Pipeline<Shape> pipeline_;
  const CopyLanes<Shape::kWeightWarps> lanes_;
  const int warp_;
  Cursor<Queues::kRankChunkLists> rank_chunk_at_;
};

}  // namespace moiety::cuda
