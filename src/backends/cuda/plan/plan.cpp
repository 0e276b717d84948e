#include "backends/cuda/plan/plan.hpp"

#include <algorithm>

#include "backends/cuda/plan/launches.hpp"
#include "backends/cuda/runtime/api.hpp"

namespace moiety::cuda {
namespace {

/// What is worth prefetching while a short plan is made.
HeadStart head_start_of(const ExpertsParams& params) {
  const ExpertSet& set = params.sets[kRouted];
  const GemmParams& up = set.gemms[kUpPhase];
  if (up.k == 0) return {};
  const PackedTiles& packed = up.packed;
  const int m_tile_bytes = packed.k_tiles * packed.bytes;
  HeadStart head = up.is_packed() ? HeadStart{.weights = {{reinterpret_cast<const char*>(packed.data)},
                                                          std::int64_t{packed.m_tiles} * m_tile_bytes,
                                                          m_tile_bytes},
                                              .matrices = 1,
                                              .rows = packed.m_tiles,
                                              .row_bytes = m_tile_bytes}
                                  : HeadStart{up.weights, up.paired ? 2 : 1, up.features, up.k * (up.is_fp8() ? 1 : 2)};
  // Prefetching delays the plan's own loads, so the amount is limited.
  const std::int64_t bytes = up.is_packed() ? 5 << 20 : 20 << 20;
  const std::int64_t share = bytes / set.rows / head.matrices / head.rows;
  head.row_bytes = static_cast<int>(std::min<std::int64_t>(share, head.row_bytes) / 256 * 256);
  return head;
}

}  // namespace

void prepare_plan(int device) {
  prepare_long_plan(static_cast<int>(device_info(device).shared_bytes_per_block));
  prepare_short_plan();
}

int* take_plan(Arena& arena, const Problem& problem, ExpertsParams& params) {
  int tiles = 0;
  int shrinks = 0;
  for (int index = 0; index < kExpertSets; ++index) {
    ExpertSet& set = params.sets[index];
    if (set.experts == 0) continue;
    set.experts_per_block = experts_per_plan_block(set.experts);
    set.first_tile = tiles;
    set.first_shrink = shrinks;
    params.plan.blocks += ceil_div(set.experts, set.experts_per_block);
    tiles += set.experts + set.rows / kMinTileRows;
    shrinks += set.rows * params.shrinks_per_row;

    if (index == kRouted && problem.config.weight_on_input) set.weight_of_row = arena.take<float>(set.rows);
    set.token_of_row = arena.take<int>(set.rows);
    set.row_of_pair = arena.take<int>(set.rows);
    set.pair_of_row = arena.take<int>(set.rows);
    for (GemmParams& gemm : set.gemms) {
      gemm.rank_chunks = arena.take<RankChunk>(std::int64_t{set.rows} * gemm.rank_chunks_per_row);
    }
  }
  params.plan.next_work_id = arena.take<int>(kPhases);
  params.plan.summaries = arena.take<PlanBlock>(kMaxPlanBlocks);
  params.plan.tiles = arena.take<Tile>(tiles);
  params.plan.progress = arena.take<Progress>(tiles);
  for (Shrink*& list : params.plan.shrinks) list = arena.take<Shrink>(shrinks);
  return arena.take<int>(1);
}

LiveRows launch_plan(ExpertsParams& params, int* live_rows, Stream stream) {
  if (is_short(params)) {
    params.plan.blocks = kExpertSets;
    launch_short_plan(params, head_start_of(params), stream);
  } else {
    launch_long_plan(params, live_rows, stream);
  }
  const ExpertSet& routed = params.sets[kRouted];
  return routed.lookup.slab_counts ? LiveRows{live_rows, routed.token_of_row} : LiveRows{};
}

}  // namespace moiety::cuda
