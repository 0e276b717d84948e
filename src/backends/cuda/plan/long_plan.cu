// A counting sort with no traffic between blocks: each keeps the pairs of its own range of experts, and counts those of
// earlier experts to learn where its rows begin. Within a block, each step of `Planner::run` reads in shared memory
// what the step before it wrote, with a __syncthreads between them.
#include <algorithm>

#include "backends/cuda/plan/launches.hpp"
#include "backends/cuda/plan/pair_sources.cuh"
#include "backends/cuda/plan/plan.hpp"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {
namespace {

/// `RankChunkCounts` of both phases, in a word.
struct alignas(4) SlotRankChunks {
  static_assert(kMaxRank / kChunkRanks < 256);
  std::uint8_t first_up;
  std::uint8_t second_up;
  bool both_up;
  std::uint8_t down;

  __device__ RankChunkCounts of(int phase) const {
    return phase == kUpPhase ? RankChunkCounts{first_up, second_up, both_up} : RankChunkCounts{down};
  }
};

struct Totals {
  int rows_before;
  int listed_pairs;
  int bins_in_use;  // bin 0 is for tokens without an adapter, and bin s + 1 for slot s
  int shrinks[kPhases];
  int rows[kMaxBlockExperts];
  int first_row[kMaxBlockExperts + 1];
  int first_tile[kMaxBlockExperts + 1];
  SlotRankChunks rank_chunks[kMaxAdapters];
};

/// The fewest tiles, of nearly equal size. The tensor cores take rows in eights.
struct TileCut {
  unsigned rows_each;
  unsigned tiles;

  __device__ TileCut(unsigned rows, unsigned limit) : rows_each(limit), tiles(min(rows, 1)) {
    if (rows <= limit) return;
    rows_each = round_up(ceil_div(rows, ceil_div(rows, limit)), 8);
    tiles = ceil_div(rows, rows_each);
  }
};

/// Rank chunks for each shrink, halved while a batch of tiles like this one would leave SMs idle. Crowded experts make
/// few tiles, so they need smaller shrinks.
__device__ int rank_chunks_per_shrink(const ExpertsParams& params, int rank_chunks, int rows) {
  int each = params.rank_chunks_per_shrink;
  while (each > 1 && (each - 1) * rows >= rank_chunks * params.rows_per_shrink) each /= 2;
  return each;
}

__device__ Share share_of_block(const ExpertsParams& params) {
  // The shared expert's work takes longest, so its block comes first, and gets the lowest work ids.
  const int block = blockIdx.x - params.sets[kShared].experts;
  const ExpertSet& set = params.sets[block < 0 ? kShared : kRouted];
  const int first_expert = max(block, 0) * set.experts_per_block;
  return {params, set, first_expert, min(set.experts_per_block, set.experts - first_expert)};
}

template <class Source>
class Planner {
 public:
  __device__ Planner(Share& share, Totals& totals, int* bins, int* live_rows)
      : params_(share.params),
        set_(share.set),
        share_(share),
        source_(share),
        totals_(totals),
        bins_(bins),
        bins_per_expert_(params_.slots.any() ? params_.slots.pool.slots + 1 : 1),
        live_rows_(live_rows) {}

  __device__ void run() {
    // The pool's tables may be read before the wait: a change to them finishes on the GPU before the layer's lock lets
    // another call launch. The batch's limits on ranks may be written by the previous kernel, so with those the count
    // comes after the wait.
    if (!params_.slots.ranks) count_slot_rank_chunks();
    if (threadIdx.x * 128 < params_.slots.pool.bytes()) {
      prefetch_to_l2(reinterpret_cast<const char*>(params_.slots.pool.entries) + threadIdx.x * 128);
    }
    clear();
    __syncthreads();
    wait_for_previous_kernel();
    if (params_.slots.ranks) count_slot_rank_chunks();
    share_.segments_valid = check_segments(params_.slots, params_.faults);
    count();
    __syncthreads();
    for (int expert = warp_index(); expert < share_.experts; expert += warps()) sum_bins(expert);
    __syncthreads();
    if (warp_index() == 0) place_experts();
    __syncthreads();
    for (int tile = warp_index(); tile < totals_.first_tile[share_.experts]; tile += warps()) describe_tile(tile);
    __syncthreads();
    if (threadIdx.x == blockDim.x - 1) summarize();
    scatter();
  }

 private:
  __device__ static int warps() { return blockDim.x / kWarpSize; }
  __device__ int* bins_of(int expert) const { return bins_ + expert * bins_per_expert_; }
  __device__ int* bin_of(const OwnPair& own) const { return bins_of(own.expert) + max(own.slot, kNone) + 1; }
  // A block does not know how many tiles and shrinks the earlier blocks have. It starts past the most that their rows
  // could make, so no two blocks write the same entry.
  __device__ int first_tile() const {
    return set_.first_tile + share_.first_expert + totals_.rows_before / unsigned{kMinTileRows};
  }
  __device__ int first_shrink() const { return set_.first_shrink + totals_.rows_before * params_.shrinks_per_row; }

  __device__ void count_slot_rank_chunks() const {
#pragma unroll 1
    for (int slot = threadIdx.x; slot < bins_per_expert_ - 1; slot += blockDim.x) {
      SlotRankChunks rank_chunks{};
      if (params_.slots.pool.id_of_slot[slot] != kNone) {
        const RankChunkCounts up = count_rank_chunks(params_, set_.gemms[kUpPhase], slot);
        const RankChunkCounts down = count_rank_chunks(params_, set_.gemms[kDownPhase], slot);
        rank_chunks = {static_cast<std::uint8_t>(up.first), static_cast<std::uint8_t>(up.second), up.both,
                       static_cast<std::uint8_t>(down.first)};
      }
      totals_.rank_chunks[slot] = rank_chunks;
    }
  }

  __device__ void clear() const {
#pragma unroll 1
    for (int bin = threadIdx.x; bin < share_.experts * bins_per_expert_; bin += blockDim.x) bins_[bin] = 0;
    if (threadIdx.x == 0) {
      totals_.rows_before = totals_.listed_pairs = totals_.shrinks[kUpPhase] = totals_.shrinks[kDownPhase] = 0;
      totals_.bins_in_use = 1;
    }
  }

  __device__ void count() {
    constexpr int kEntriesPerLine = 128 / sizeof(SlotDirectory::Entry);
    if (const int entry = threadIdx.x * kEntriesPerLine; bins_per_expert_ > 1 && entry <= params_.slots.pool.mask) {
      prefetch_to_l1(params_.slots.pool.entries + entry);
    }
    int bins_in_use = 0;
    int earlier = source_.scan(
        [&](const OwnPair& own) {
          atomicAdd(bin_of(own), 1);
          bins_in_use = max(bins_in_use, own.slot + 2);
        },
        [&](unsigned pair, int expert) { skip_pair(params_, set_, pair, expert); });
    earlier = __reduce_add_sync(kAllLanes, earlier);
    bins_in_use = __reduce_max_sync(kAllLanes, bins_in_use);
    if (lane_index() == 0) {
      atomicAdd(&totals_.rows_before, earlier);
      atomicMax(&totals_.bins_in_use, bins_in_use);
    }
  }

  /// Turns an expert's counts into the running ends of its bins.
  __device__ void sum_bins(int expert) const {
    int rows = 0;
#pragma unroll 1
    for (int first = 0; first < totals_.bins_in_use; first += kWarpSize) {
      const int bin = first + lane_index();
      const bool used = bin < totals_.bins_in_use;
      const int end = rows + inclusive_sum(used ? bins_of(expert)[bin] : 0);
      if (used) bins_of(expert)[bin] = end;
      rows = last_lane(end);
    }
    if (lane_index() == 0) totals_.rows[expert] = rows;
  }

  __device__ void place_experts() const {
    int row = totals_.rows_before;
    int tile = 0;
#pragma unroll 1
    for (int first = 0; first <= share_.experts; first += kWarpSize) {
      const int expert = first + lane_index();
      const int rows = expert < share_.experts ? totals_.rows[expert] : 0;
      const int tiles = TileCut(rows, params_.tile_rows).tiles;
      row += inclusive_sum(rows);
      tile += inclusive_sum(tiles);
      if (expert <= share_.experts) {
        totals_.first_row[expert] = row - rows;
        totals_.first_tile[expert] = tile - tiles;
      }
      row = last_lane(row);
      tile = last_lane(tile);
    }
  }

  /// Lists the rank chunks of the adapters in rows [begin, begin + tile.rows) of an expert.
  __device__ void list_rank_chunks(const int* ends, int begin, Tile& tile) const {
#pragma unroll 1
    for (int first = 1; first < totals_.bins_in_use; first += kWarpSize) {
      const int bin = min(first + lane_index(), totals_.bins_in_use - 1);
      const int low = max(ends[bin - 1] - begin, 0);
      const int high = min(ends[bin] - begin, tile.rows);
      const SlotRankChunks rank_chunks =
          bin == first + lane_index() && low < high ? totals_.rank_chunks[bin - 1] : SlotRankChunks{};
      // One scan serves both phases, in sixteen bits each.
      const int both_ends = inclusive_sum(rank_chunks.of(kUpPhase).total() | rank_chunks.down << 16);
      const int both_totals = last_lane(both_ends);
#pragma unroll
      for (int phase = 0; phase < kPhases; ++phase) {
        const int end = tile.rank_chunks[phase] + (both_ends >> 16 * phase & 0xFFFF);
        write_rank_chunks(set_.gemms[phase], tile.first_row, end, rank_chunks.of(phase), bin - 1, low, high);
        tile.rank_chunks[phase] += both_totals >> 16 * phase & 0xFFFF;
      }
    }
  }

  __device__ int expert_of_tile(int local_tile) const {
    const auto is_past = [&](int expert) {
      return expert < share_.experts && totals_.first_tile[expert + 1] <= local_tile;
    };
    static_assert(kMaxBlockExperts <= 2 * kWarpSize);
    return __reduce_add_sync(kAllLanes, is_past(lane_index()) + is_past(lane_index() + kWarpSize));
  }

  __device__ void describe_tile(int local_tile) const {
    const int expert = expert_of_tile(local_tile);
    const TileCut cut(totals_.rows[expert], params_.tile_rows);
    const int begin = (local_tile - totals_.first_tile[expert]) * cut.rows_each;
    Tile tile{.expert = share_.first_expert + expert,
              .first_row = totals_.first_row[expert] + begin,
              .rows = min(static_cast<int>(cut.rows_each), totals_.rows[expert] - begin),
              .first_sibling = first_tile() + totals_.first_tile[expert],
              .siblings = static_cast<int>(cut.tiles)};
    list_rank_chunks(bins_of(expert), begin, tile);
#pragma unroll
    for (int phase = 0; phase < kPhases; ++phase) {
      tile.shrink_size_log2[phase] = __ffs(rank_chunks_per_shrink(params_, tile.rank_chunks[phase], tile.rows)) - 1;
    }

    const int index = first_tile() + local_tile;
    if (lane_index() == 0) {
      params_.plan.tiles[index] = tile;
      params_.plan.progress[index] = {};
    }
    // Each half of the warp lists the shrinks of one phase.
    constexpr int kHalf = kWarpSize / kPhases;
    const int phase = lane_index() / kHalf;
    const int lane = lane_index() % kHalf;
    const int shrinks = tile.shrinks(phase);
    const int first = from_lane(phase * kHalf, lane == 0 ? atomicAdd(&totals_.shrinks[phase], shrinks) : 0);
    Shrink* list = params_.plan.shrinks[phase] + first_shrink() + first;
#pragma unroll 1
    for (int i = lane; i < shrinks; i += kHalf) list[i] = {index, i * tile.rank_chunks_per_shrink(phase)};
  }

  __device__ void summarize() const {
    params_.plan.summaries[blockIdx.x] = {blockIdx.x < params_.sets[kShared].experts ? kShared : kRouted,
                                          first_tile(),
                                          totals_.first_tile[share_.experts],
                                          first_shrink(),
                                          {totals_.shrinks[kUpPhase], totals_.shrinks[kDownPhase]}};
    if (blockIdx.x != gridDim.x - 1) return;
    params_.plan.next_work_id[kUpPhase] = params_.plan.next_work_id[kDownPhase] = 0;
    *live_rows_ = totals_.first_row[share_.experts];
  }

  // The atomics give the rows of a bin in an order that varies from run to run. No result depends on it, since each row
  // is a column of its own in the MMA. A backward pass sums over rows, and so sorts them again.
  __device__ void scatter() const {
    if (totals_.first_tile[share_.experts] == 0) return;
    source_.rescan([&](const OwnPair& own) {
      const int row = totals_.first_row[own.expert] + atomicSub(bin_of(own), 1) - 1;
      write_row(params_, set_, own.pair, own.token, own.slot, row);
    });
  }

  const ExpertsParams& params_;
  const ExpertSet& set_;
  Share& share_;
  Source source_;
  Totals& totals_;
  int* const bins_;
  const int bins_per_expert_;
  int* const live_rows_;
};

template <class Source>
__global__ void __launch_bounds__(kMaxPlanThreads)
    long_plan_kernel(const __grid_constant__ ExpertsParams params, int* live_rows, int list_capacity) {
  __shared__ Totals totals;
  extern __shared__ PairList::Entry entries[];  // and after them the bins
  let_next_kernel_start();
  prefetch_parameter(params);
  Share share = share_of_block(params);
  share.list = {entries, list_capacity, &totals.listed_pairs};
  Planner<Source>(share, totals, reinterpret_cast<int*>(entries + list_capacity), live_rows).run();
}

int room_for_bins(int shared_bytes) { return shared_bytes - round_up(static_cast<int>(sizeof(Totals)), 1024); }

}  // namespace

int most_slots_of_plan(int experts, int shared_bytes) {
  return room_for_bins(shared_bytes) / static_cast<int>(sizeof(int)) / experts_per_plan_block(std::max(experts, 1)) - 1;
}

void prepare_long_plan(int shared_bytes) {
  for (const auto kernel : {long_plan_kernel<HeldPairs>, long_plan_kernel<SiftedPairs>, long_plan_kernel<SlabRows>}) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, room_for_bins(shared_bytes)),
          "reserve shared memory for the plan");
  }
}

void launch_long_plan(const ExpertsParams& params, int* live_rows, Stream stream) {
  const ExpertSet& routed = params.sets[kRouted];
  const int experts = std::max(routed.experts_per_block, 1);
  const std::size_t bins = static_cast<std::size_t>(experts) * (params.slots.any() ? params.slots.pool.slots + 1 : 1);
  const auto start = [&](auto kernel, int threads, int list_capacity = 0) {
    // A warp for each expert, so that they are described at once.
    threads = std::min(round_up(std::max(threads, experts * kWarpSize), 4 * kWarpSize), kMaxPlanThreads);
    launch(kernel, {dim3(params.plan.blocks), threads, bins * sizeof(int) + list_capacity * sizeof(PairList::Entry)},
           stream, params, live_rows, list_capacity);
  };
  if (routed.lookup.slab_counts) return start(long_plan_kernel<SlabRows>, 4 * kWarpSize * experts);
  const int holding = HeldPairs::threads_for(params);
  if (holding <= kMaxPlanThreads) return start(long_plan_kernel<HeldPairs>, holding);
  // A block's experts may get several times their share of the pairs. Every GPU has this much room.
  constexpr int kUnevenness = 3;
  const int room = room_for_bins(kLeastSharedBytes) - static_cast<int>(bins * sizeof(int));
  const std::int64_t wanted = std::int64_t{kUnevenness} * std::max(routed.rows, params.tokens) / params.plan.blocks;
  start(long_plan_kernel<SiftedPairs>, holding,
        static_cast<int>(std::min<std::int64_t>(wanted, std::max(room, 0) / sizeof(PairList::Entry))));
}

}  // namespace moiety::cuda
