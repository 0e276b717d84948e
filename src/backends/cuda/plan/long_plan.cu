// A counting sort with no traffic between blocks: each reads every id, keeps the pairs of its own run of experts, and
// counts those of earlier experts to learn where its rows begin.
#include <algorithm>

#include "backends/cuda/plan/entries.cuh"
#include "backends/cuda/plan/plan.hpp"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {
namespace {

constexpr int kMaxBlockExperts = ceil_div(kMaxExperts, kMaxPlanBlocks - 1);
constexpr int kMaxBins = kMaxBlockExperts * (kMaxAdapters + 1);

struct Totals {
  int rows_before;
  int bins_in_use;  // bin 0 is for tokens without an adapter, and bin s + 1 for slot s
  int shrinks[kPhases];
  int rows[kMaxBlockExperts];
  int first_row[kMaxBlockExperts + 1];
  int first_tile[kMaxBlockExperts + 1];
};

/// The fewest tiles, of nearly equal size. The tensor cores take rows in eights.
struct TileCut {
  int rows_each = 8;
  int tiles = 0;

  __device__ TileCut(int rows, int limit) {
    if (rows == 0) return;
    rows_each = rows <= limit ? limit : round_up(ceil_div(rows, ceil_div(rows, limit)), 8);
    tiles = rows <= limit ? 1 : ceil_div(rows, rows_each);
  }
};

class Planner {
 public:
  __device__ Planner(const Job& job, Totals& totals, int* bins)
      : job_(job),
        bank_index_(job.banks[kShared].experts > 0 && blockIdx.x == 0 ? kShared : kRouted),
        bank_(job.banks[bank_index_]),
        totals_(totals),
        bins_(bins),
        bins_per_expert_(job.slots.any() ? job.slots.slots + 1 : 1) {
    const int block = blockIdx.x - (bank_index_ == kRouted ? job.banks[kShared].experts : 0);
    first_expert_ = block * bank_.experts_per_block;
    experts_ = min(bank_.experts_per_block, bank_.experts - first_expert_);
  }

  __device__ void run() {
    clear();
    wait_for_previous_kernel();
    count();
    __syncthreads();
    for (int expert = warp_index(); expert < experts_; expert += warps()) sum_bins(expert);
    __syncthreads();
    if (warp_index() == 0) place_experts();
    __syncthreads();
    for (int tile = warp_index(); tile < totals_.first_tile[experts_]; tile += warps()) describe_tile(tile);
    __syncthreads();
    if (threadIdx.x == 0) summarize();
    scatter();
  }

 private:
  __device__ static int warps() { return blockDim.x / kWarpSize; }
  __device__ int* bins_of(int expert) const { return bins_ + expert * bins_per_expert_; }
  // These bounds leave room for the earlier blocks' entries, however their rows are spread.
  __device__ int first_tile() const { return bank_.first_tile + first_expert_ + totals_.rows_before / job_.tile_rows; }
  __device__ int first_shrink() const { return bank_.first_shrink + totals_.rows_before * job_.shrinks_per_row; }

  __device__ void clear() {
    for (int bin = threadIdx.x; bin < experts_ * bins_per_expert_; bin += blockDim.x) bins_[bin] = 0;
    if (threadIdx.x == 0) {
      totals_.rows_before = totals_.shrinks[kUpPhase] = totals_.shrinks[kDownPhase] = 0;
      totals_.bins_in_use = 1;
    }
    prefetch_tables(job_, threadIdx.x * gridDim.x + blockIdx.x, blockDim.x * gridDim.x);
    prefetch_parameter(job_);
    __syncthreads();
  }

  __device__ int expert_of(unsigned pair) const {
    return bank_.lookup.ids ? bank_.lookup.expert_of(pair / bank_.top_k, pair % bank_.top_k) : 0;
  }

  /// Calls own(pair) for this block's pairs, and other(pair) for skipped ones if it is the first block. Returns how
  /// many of the pairs that this thread read belong to earlier blocks.
  template <class Read, class Own, class Other>
  __device__ int scan_pairs(Read read, Own own, Other other) const {
    // Most pairs belong to other blocks. Sifting a batch first keeps many loads in flight and the warp together.
    constexpr int kBatch = 16;
    int earlier = 0;
    for (unsigned first = threadIdx.x; first < bank_.rows; first += kBatch * blockDim.x) {
      unsigned chosen = 0;
      const auto sift = [&](int i, int expert) {
        const bool mine = expert < first_expert_ + experts_ && (expert >= first_expert_ || first_expert_ == 0);
        chosen |= static_cast<unsigned>(mine) << i;
        earlier += static_cast<unsigned>(expert) < first_expert_;
      };
      if (first + (kBatch - 1) * blockDim.x < bank_.rows) {
        int experts[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) experts[i] = read(first + i * blockDim.x);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) sift(i, experts[i]);
      } else {
#pragma unroll 4
        for (int i = 0; first + i * blockDim.x < bank_.rows; ++i) sift(i, read(first + i * blockDim.x));
      }
      for (; chosen != 0; chosen &= chosen - 1) {
        const unsigned pair = first + (__ffs(chosen) - 1) * blockDim.x;
        const int slot = job_.slots.slot_of(pair / bank_.top_k);
        const int expert = read(pair);
        if (expert >= 0) {
          own(pair, expert - first_expert_, slot);
        } else {
          other(pair, expert);
        }
      }
    }
    return earlier;
  }

  template <class Own, class Other>
  __device__ int for_each_pair(Own own, Other other) const {
    const Strided& ids = bank_.lookup.ids;
    const bool dense = ids && !bank_.lookup.map && ids.column_stride == 1 && ids.row_stride == bank_.top_k;
    const auto checked = [&](auto id) { return id >= kNone && id < bank_.experts ? static_cast<int>(id) : kInvalid; };
    if (dense && ids.dtype == DType::kI32) {
      return scan_pairs([&](unsigned pair) { return checked(static_cast<const int*>(ids.data)[pair]); }, own, other);
    }
    if (dense) {
      return scan_pairs([&](unsigned pair) { return checked(static_cast<const long*>(ids.data)[pair]); }, own, other);
    }
    return scan_pairs([&](unsigned pair) { return expert_of(pair); }, own, other);
  }

  __device__ void count() {
    for (int token = threadIdx.x; job_.slots.ids && token < min(job_.tokens, 4 * blockDim.x); token += blockDim.x) {
      prefetch_token(job_, token);
    }
    int bins_in_use = 0;
    int earlier = for_each_pair(
        [&](unsigned /*pair*/, int expert, int slot) {
          if (slot == kInvalid) atomicOr(job_.faults, kBadAdapterId);
          atomicAdd(&bins_of(expert)[max(slot + 1, 0)], 1);
          bins_in_use = max(bins_in_use, slot + 2);
        },
        [&](unsigned pair, int expert) {
          if (expert == kInvalid) atomicOr(job_.faults, kBadExpertId);
          bank_.row_of_pair[pair] = kNone;
        });
    earlier = __reduce_add_sync(kAllLanes, earlier);
    bins_in_use = __reduce_max_sync(kAllLanes, bins_in_use);
    if (lane_index() == 0) {
      atomicAdd(&totals_.rows_before, earlier);
      atomicMax(&totals_.bins_in_use, bins_in_use);
    }
  }

  /// Turns an expert's counts into the running ends of its bins.
  __device__ void sum_bins(int expert) {
    int rows = 0;
    for (int first = 0; first < totals_.bins_in_use; first += kWarpSize) {
      const int bin = first + lane_index();
      const bool used = bin < totals_.bins_in_use;
      const int end = rows + inclusive_sum(used ? bins_of(expert)[bin] : 0);
      if (used) bins_of(expert)[bin] = end;
      rows = last_lane(end);
    }
    if (lane_index() == 0) totals_.rows[expert] = rows;
  }

  __device__ void place_experts() {
    int row = totals_.rows_before;
    int tile = 0;
    for (int first = 0; first <= experts_; first += kWarpSize) {
      const int expert = first + lane_index();
      const int rows = expert < experts_ ? totals_.rows[expert] : 0;
      const int tiles = TileCut(rows, job_.tile_rows).tiles;
      row += inclusive_sum(rows);
      tile += inclusive_sum(tiles);
      if (expert <= experts_) {
        totals_.first_row[expert] = row - rows;
        totals_.first_tile[expert] = tile - tiles;
      }
      row = last_lane(row);
      tile = last_lane(tile);
    }
  }

  /// Lists the strips of the adapters in rows [begin, begin + tile.rows) of an expert.
  __device__ void list_strips(const int* ends, int begin, Tile& tile) const {
    for (int first = 1; first < totals_.bins_in_use; first += kWarpSize) {
      const int bin = min(first + lane_index(), totals_.bins_in_use - 1);
      const int low = max(ends[bin - 1] - begin, 0);
      const int high = min(ends[bin] - begin, tile.rows);
      const bool present = bin == first + lane_index() && low < high;
      if (!__any_sync(kAllLanes, present)) continue;
      StripCounts counts[kPhases];
#pragma unroll
      for (int phase = 0; phase < kPhases; ++phase) {
        if (present) counts[phase] = count_strips(job_, bank_.products[phase], bin - 1);
      }
#pragma unroll
      for (int phase = 0; phase < kPhases; ++phase) {
        const int end = tile.strips[phase] + inclusive_sum(counts[phase].total());
        write_strips(bank_.products[phase], tile.first_row, end, counts[phase], bin - 1, low, high);
        tile.strips[phase] = last_lane(end);
      }
    }
  }

  __device__ void describe_tile(int local_tile) {
    int expert = 0;
    while (totals_.first_tile[expert + 1] <= local_tile) ++expert;
    const TileCut cut(totals_.rows[expert], job_.tile_rows);
    const int begin = (local_tile - totals_.first_tile[expert]) * cut.rows_each;
    Tile tile{.expert = first_expert_ + expert,
              .first_row = totals_.first_row[expert] + begin,
              .rows = min(cut.rows_each, totals_.rows[expert] - begin),
              .first_sibling = first_tile() + totals_.first_tile[expert],
              .siblings = cut.tiles};
    list_strips(bins_of(expert), begin, tile);

    const int index = first_tile() + local_tile;
    if (lane_index() == 0) {
      job_.plan.tiles[index] = tile;
      job_.plan.progress[index] = {};
    }
#pragma unroll
    for (int phase = 0; phase < kPhases; ++phase) {
      if (tile.strips[phase] == 0) continue;
      const int shrinks = ceil_div(tile.strips[phase], job_.strips_per_shrink);
      const int first = first_lane(lane_index() == 0 ? atomicAdd(&totals_.shrinks[phase], shrinks) : 0);
      for (int i = lane_index(); i < shrinks; i += kWarpSize) {
        job_.plan.shrinks[phase][first_shrink() + first + i] = {index, i * job_.strips_per_shrink};
      }
    }
  }

  __device__ void summarize() const {
    job_.plan.summaries[blockIdx.x] = {bank_index_,
                                       first_tile(),
                                       totals_.first_tile[experts_],
                                       first_shrink(),
                                       {totals_.shrinks[kUpPhase], totals_.shrinks[kDownPhase]}};
    if (blockIdx.x == 0) job_.plan.tickets[kUpPhase] = job_.plan.tickets[kDownPhase] = 0;
  }

  // The order within a bin varies from run to run; no result depends on it.
  __device__ void scatter() {
    if (totals_.first_tile[experts_] == 0) return;
    for_each_pair(
        [&](unsigned pair, int expert, int slot) {
          const int row = totals_.first_row[expert] + atomicSub(&bins_of(expert)[max(slot + 1, 0)], 1) - 1;
          write_row(job_, bank_, pair, row);
        },
        [](unsigned /*pair*/, int /*expert*/) {});
  }

  const Job& job_;
  const int bank_index_;
  const Bank& bank_;
  Totals& totals_;
  int* const bins_;
  const int bins_per_expert_;
  int first_expert_;
  int experts_;
};

__global__ void __launch_bounds__(1024) long_plan_kernel(const __grid_constant__ Job job) {
  __shared__ Totals totals;
  extern __shared__ int bins[];
  let_next_kernel_start();
  Planner(job, totals, bins).run();
}

}  // namespace

void prepare_long_plan() {
  check(cudaFuncSetAttribute(long_plan_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxBins * sizeof(int)),
        "reserve shared memory for the plan");
}

void launch_long_plan(const Job& job, Stream stream) {
  const Bank& routed = job.banks[kRouted];
  const int experts = std::max(routed.experts_per_block, 1);
  const std::size_t bins = static_cast<std::size_t>(experts) * (job.slots.any() ? job.slots.slots + 1 : 1);
  const int pairs = std::max(routed.rows, job.tokens);
  const int threads = pairs <= 128 ? 128 : pairs <= 512 ? 512 : 1024;
  launch(long_plan_kernel, {dim3(job.plan.blocks), threads, bins * sizeof(int)}, stream, job);
}

}  // namespace moiety::cuda
