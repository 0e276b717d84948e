// The plan of a decode batch with at most 32 pairs: one warp for each expert set, and a lane for each pair.
#include <algorithm>

#include "backends/cuda/plan/entries.cuh"
#include "backends/cuda/plan/launches.hpp"
#include "backends/cuda/runtime/carveout.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxFetchingBlocks = 128;

/// A pair as a number that sorts by expert, then by slot with "none" first.
struct Key {
  static constexpr int kLaneBits = 5;
  static constexpr int kSlotBits = 11;
  static_assert(kMaxAdapters < 1 << kSlotBits);
  int bits;

  __device__ static Key of(int expert, int slot) {
    const int segment = (expert < 0 ? kMaxExperts : expert) << kSlotBits | max(slot + 1, 0);
    return {segment << kLaneBits | lane_index()};
  }
  __device__ int expert() const { return bits >> (kSlotBits + kLaneBits); }
  __device__ int segment() const { return bits >> kLaneBits; }
  __device__ int slot() const { return segment() % (1 << kSlotBits) - 1; }
  __device__ bool skipped() const { return expert() == kMaxExperts; }
};

struct LaneRange {
  int begin;
  int end;
};

__device__ LaneRange lanes_sharing(int value) {
  const unsigned lanes = __match_any_sync(kAllLanes, value);
  return {__ffs(lanes) - 1, kWarpSize - __clz(lanes)};
}

/// Returns the key of row `lane`.
__device__ Key sort_pairs(const ExpertsParams& params, const ExpertSet& set, Key (&sorted)[kWarpSize]) {
  const int pair = lane_index();
  int expert = kNone;
  int slot = kNone;
  const bool segments_valid = check_segments(params.slots, params.faults);
  if (pair < set.rows) {
    const int token = pair / set.top_k;
    prefetch_token(params, token);
    expert = set.lookup.ids ? set.lookup.expert_of(token, pair - token * set.top_k) : 0;
    slot = check_slot(params.slots, segments_valid, token, params.faults);
  }
  const Key key = Key::of(expert, slot);
  int row = 0;
#pragma unroll 8
  for (int other = 0; other < kWarpSize; ++other) row += from_lane(other, key.bits) < key.bits;
  sorted[row] = key;
  if (expert >= 0) {
    write_row(params, set, pair, pair / set.top_k, slot, row);
  } else if (pair < set.rows) {
    skip_pair(params, set, pair, expert);
  }
  __syncwarp();
  return sorted[pair];
}

__device__ void plan_set(const ExpertsParams& params, int set_index, Key (&sorted)[kWarpSize]) {
  const ExpertSet& set = params.sets[set_index];
  const Key key = sort_pairs(params, set, sorted);
  const int row = lane_index();
  const bool adapted = !key.skipped() && key.slot() >= 0;
  RankChunkCounts counts[kPhases];
#pragma unroll
  for (int phase = 0; phase < kPhases; ++phase) {
    if (adapted) counts[phase] = count_rank_chunks(params, set.gemms[phase], key.slot());
  }

  // A tile holds at least sixteen rows, so an expert has one tile or two.
  const LaneRange expert = lanes_sharing(key.expert());
  const int sibling = row - expert.begin >= params.tile_rows ? 1 : 0;
  const int tile_begin = expert.begin + sibling * params.tile_rows;
  const int tile_end = min(tile_begin + params.tile_rows, expert.end);
  const bool leads_tile = !key.skipped() && row == tile_begin;
  const unsigned leaders = __ballot_sync(kAllLanes, leads_tile);
  const int index = set.first_tile + __popc(leaders & ((1U << tile_begin) - 1));
  Tile tile{key.expert(), tile_begin, tile_end - tile_begin, index - sibling,
            expert.end - expert.begin > params.tile_rows ? 2 : 1};
  PlanBlock summary{set_index, set.first_tile, __popc(leaders), set.first_shrink};

  if (__any_sync(kAllLanes, adapted)) {
    const LaneRange segment = lanes_sharing(key.segment() * 2 + sibling);
#pragma unroll
    for (int phase = 0; phase < kPhases; ++phase) {
      if (row != segment.begin) counts[phase] = {};
      const int end = inclusive_sum(counts[phase].total());
      const int before = from_lane(tile_begin, end - counts[phase].total());
      write_rank_chunks(set.gemms[phase], tile_begin, end - before, counts[phase], key.slot(), row - tile_begin,
                        segment.end - tile_begin);
      tile.rank_chunks[phase] = from_lane(tile_end - 1, end) - before;
      tile.shrink_size_log2[phase] = __ffs(params.rank_chunks_per_shrink) - 1;

      const int shrinks = leads_tile ? tile.shrinks(phase) : 0;
      const int shrinks_end = inclusive_sum(shrinks);
      Shrink* list = params.plan.shrinks[phase] + set.first_shrink + shrinks_end - shrinks;
#pragma unroll 1
      for (int i = 0; i < shrinks; ++i) list[i] = {index, i * params.rank_chunks_per_shrink};
      summary.shrinks[phase] = last_lane(shrinks_end);
    }
  }
  if (leads_tile) {
    params.plan.tiles[index] = tile;
    params.plan.progress[index] = {};
  }
  // The shared expert's work takes longest, so its summary comes first, and gets the lowest work ids.
  if (row == 0) params.plan.summaries[set_index == kShared ? 0 : 1] = summary;
  if (row < kPhases) params.plan.next_work_id[row] = 0;
}

/// Block (x, y) fetches for pair y.
__device__ void fetch_head_start(const ExpertSet& set, const HeadStart& head, unsigned first, unsigned step) {
  constexpr unsigned kPieceBytes = 64;
  const int expert = set.lookup.expert_of(blockIdx.y / set.top_k, blockIdx.y % set.top_k);
  if (expert < 0) return;
  const unsigned pieces = head.row_bytes / kPieceBytes;
#pragma unroll 1
  for (unsigned i = first; i < head.rows * pieces; i += step) {
    const std::int64_t offset = expert * head.weights.expert_pitch + std::int64_t{i / pieces} * head.weights.row_pitch +
                                i % pieces * kPieceBytes;
    prefetch_to_l2(head.weights.matrices[0] + offset);
    if (head.matrices == 2) prefetch_to_l2(head.weights.matrices[1] + offset);
  }
}

// With 32 registers for a thread, the grouped kernel's largest block can start on an SM that runs one of these.
__global__ void __maxnreg__(32)
    short_plan_kernel(const __grid_constant__ ExpertsParams params, const __grid_constant__ HeadStart head) {
  __shared__ Key sorted[kExpertSets][kWarpSize];
  let_next_kernel_start();
  const bool plans = blockIdx.x == 0 && blockIdx.y == 0;
  if (plans) {
    prefetch_tables(params, threadIdx.x, kThreads);
    prefetch_parameter(params);
  }
  wait_for_previous_kernel();
  if (blockIdx.x > 0) {
    fetch_head_start(params.sets[kRouted], head, (blockIdx.x - 1) * kThreads + threadIdx.x, (gridDim.x - 1) * kThreads);
  } else if (const int set = first_lane(warp_index()); plans && set < kExpertSets) {
    plan_set(params, set, sorted[set]);
  }
}

}  // namespace

void prepare_short_plan() { prefer_max_shared_memory(short_plan_kernel); }

void launch_short_plan(const ExpertsParams& params, const HeadStart& head_start, Stream stream) {
  const int pairs = params.sets[kRouted].rows;
  const dim3 grid = head_start.row_bytes > 0 ? dim3(1 + std::max(kMaxFetchingBlocks / pairs - 1, 1), pairs) : dim3(1);
  launch(short_plan_kernel, {grid, kThreads}, stream, params, head_start);
}

}  // namespace moiety::cuda
