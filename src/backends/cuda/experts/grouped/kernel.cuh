// The grouped GEMM with LoRA: one persistent, warp-specialised kernel for decode and prefill alike, with a block on
// each SM. Shrink-up, up, shrink-down and down all go through one pipeline. A shrink is a GEMM whose weights are A. An
// expand is further k-tiles of the base GEMM's mainloop, with B as the weights and the shrunk rows as the tokens.
// A backward pass runs the same kernel in the transposed tile shapes (gemm/copy_transposed.cuh).
//
// Warps, in order. C counts the consumer warps, and P the producer warps of both kinds.
//
//   consumers         8 or 16  consumer.cuh         Run the mainloop and the epilogue, in warpgroups of four
//   weight producers  1 or 2   weight_producer.cuh  Fill the weight side of each stage
//   scheduler         1        scheduler.cuh        Claims work ids, and posts each as one or more `Work`
//   publisher         1        scheduler.cuh        Tells other blocks of finished work
//   token producers   1 to 4   token_producer.cuh   Wait for a work's inputs, and fill the token side
//
// Shared memory, in order: `SharedStorage`, which is padded to 1024 bytes, and then the stages.
//
//   buffers[warpgroup][2]      16 tokens of results, which the epilogue transposes
//   queues.works[6]            The ring of `Work`
//   queues.rank_chunks[3][32]  The ring of lists of rank chunks to expand
//   token_scales[6]            With FP8 tokens, those of each work's rows
//   mbarriers                  The rest of `queues`, and `stage_barriers`
//   stages[up to 12]           Each is [weights 0, weights 1, ... unused ... tokens 1, tokens 0], in k-tiles
//
// mbarriers. "Each warp" means that one lane arrives for it.
//
//   Barrier                Count  Who arrives, and when                                 Who waits
//   stage full             32 P   Each producer thread, when its cp.async have landed.  Consumers
//                                 With TMA, lane 0 arrives for its warp, and the
//                                 barrier also waits for TMA's bytes
//   stage empty            C      Each consumer warp, when it has read the stage        Producers
//   work_ring full         1      The scheduler, when it has written the `Work`         All other warps
//   work_ring empty        P + 1  Each producer warp, when it has issued the work's     Scheduler
//                                 copies, and the publisher, after `stored`
//   rank_chunk_ring full   1      The scheduler, when it has written the list           Producers
//   rank_chunk_ring empty  P      Each producer warp, when it has read the list         Scheduler
//   stored[work]           C      Each consumer warp, after the work's epilogue         Publisher
//   claim_next             2      One token producer thread, when the work id has its   Scheduler
//                                 inputs, and one weight producer thread, near its end
//
// Named barriers, for consumer warpgroup g.
//
//   Number  Threads  Use
//   0       all      __syncthreads, once: the mbarriers are initialised
//   1 + g   128      All of g arrive and wait: between writing and reading an epilogue buffer (RowWriter), and
//                    between NanGuard's writes to a stage and the wgmma that reads it
//
// Counters in global memory, which the plan zeroes. Publishers add to the last two with release, and token producers
// poll them with acquire.
//
//   next_work_id         Schedulers take the next work id from it
//   Progress::shrunk     The tile's finished shrinks in each phase. An expand waits for all of them
//   Progress::activated  The tile's finished parts of the up GEMM. The down GEMM and its shrinks wait for all of them
#pragma once

#include "backends/cuda/experts/grouped/consumer.cuh"
#include "backends/cuda/experts/grouped/scheduler.cuh"
#include "backends/cuda/experts/grouped/tile_shapes.hpp"
#include "backends/cuda/experts/grouped/token_producer.cuh"
#include "backends/cuda/experts/grouped/weight_producer.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {

/// The compile-time sizes of a thread block, for entry `Index` of kTileShapes.
template <int Index, int WeightWarps, int TokenWarps>
struct BlockShape {
  static constexpr int kTileRows = kTileShapes[Index].tile_rows;
  static constexpr int kWarpgroups = kTileShapes[Index].warpgroups;
  static constexpr int kMTiles = kTileShapes[Index].m_tiles;
  // An MMA's N is a multiple of it.
  static constexpr int kWidthStep = kTileShapes[Index].engine == Engine::kHopper ? 8 : 16;
  static constexpr bool kTakesQuantized = kTileShapes[Index].quantized != Quantized::kRefused;
  static constexpr bool kFp8Tokens = kTileShapes[Index].quantized == Quantized::kTimesFp8Tokens;
  static constexpr bool kTransposed = kTileShapes[Index].transposed;
  static constexpr int kKTilesAtOnce = kTileShapes[Index].k_tiles_at_once();
  static constexpr int kPackedTilesAtOnce = kKTilesAtOnce * kMTiles;
  static constexpr int kWarpgroupRows = 64 * kMTiles;
  static constexpr int kWarpgroupTileBytes = kWarpgroupRows * kSmemRowBytes;  // one k-tile of plain weights

  // The warps, in order.
  static constexpr int kConsumerWarps = 4 * kWarpgroups;
  static constexpr int kWeightWarps = WeightWarps;
  static constexpr int kSchedulerWarp = kConsumerWarps + kWeightWarps;
  static constexpr int kPublisherWarp = kSchedulerWarp + 1;
  static constexpr int kTokenWarps = TokenWarps;
  static constexpr int kThreads = (kPublisherWarp + 1 + kTokenWarps) * kWarpSize;
};

/// The start of a block's shared memory. The stages follow it, as many as the GPU has room for.
template <class Shape>
struct alignas(1024) SharedStorage {
  EpilogueBuffers<Shape> buffers[Shape::kWarpgroups];
  Queues queues;
  TokenScales<Shape> token_scales;
  RingBarriers<kMaxStages> stage_barriers;
};

template <class Shape, DType Type>
class ThreadBlock {
 public:
  /// Returns once the plan can be read. Usually that takes a wait for the previous kernel.
  ///
  /// With `follows_transform` the previous kernel only transforms inputs, and it lets this one start only when the plan
  /// has finished. The block then skips the wait, so that weights and shrinks overlap that kernel, and the token
  /// producers wait before they read what it writes.
  __device__ __forceinline__ explicit ThreadBlock(const ExpertsParams& params)
      : params_(params), warp_(first_lane(warp_index())) {
    constexpr int kProducerWarps = Shape::kWeightWarps + Shape::kTokenWarps;
    if (warp_ == 0) memory().stage_barriers.init(kProducerWarps * kWarpSize, Shape::kConsumerWarps);
    if (warp_ == 1) memory().queues.init(kProducerWarps, Shape::kConsumerWarps);
    // L1 may still hold lines of an earlier call's plan. If the block skips the wait, this fence drops them.
    if (warp_ == 2 && params.follows_transform) __threadfence();
    if (warp_ == 3) prefetch_parameter(params);
    // These make the new mbarriers visible to TMA and to every warp.
    arch::fence_async_proxy();
    __syncthreads();
    if (!params.follows_transform) wait_for_previous_kernel();
    let_next_kernel_start();
  }

  __device__ __forceinline__ bool is_consumer() const { return warp_ < Shape::kConsumerWarps; }

  /// The role of a consumer warp.
  template <class Mainloop>
  __device__ __forceinline__ void consume() {
    Consumer<Shape, Type, Mainloop>(params_, memory().queues, memory().token_scales, pipeline(),
                                    memory().buffers[warp_ / 4], warp_)
        .run();
  }

  /// The roles of all other warps. `copies` brings the base weights.
  template <class Copies>
  __device__ __forceinline__ void run_other_roles(const Copies& copies) {
    Queues& queues = memory().queues;
    if (warp_ < Shape::kSchedulerWarp) {
      WeightProducer<Shape>(params_, queues, pipeline(), warp_ - Shape::kConsumerWarps).run(copies);
    } else if (warp_ == Shape::kSchedulerWarp) {
      Scheduler<Shape>(params_, queues).run();
    } else if (warp_ == Shape::kPublisherWarp) {
      publish_results(params_, queues);
    } else {
      TokenProducer<Shape>(params_, queues, memory().token_scales, pipeline(), warp_ - Shape::kPublisherWarp - 1).run();
    }
    arch::wait_for_copies();
  }

 private:
  __device__ __forceinline__ static SharedStorage<Shape>& memory() {
    extern __shared__ __align__(1024) std::uint8_t shared_bytes[];
    return *reinterpret_cast<SharedStorage<Shape>*>(shared_bytes);
  }
  __device__ __forceinline__ Pipeline<Shape> pipeline() const {
    return {params_.stages, memory().stage_barriers, reinterpret_cast<std::uint8_t*>(&memory() + 1)};
  }

  const ExpertsParams& params_;
  const int warp_;
};

}  // namespace moiety::cuda
