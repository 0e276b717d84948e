#include "backends/cuda/experts/grouped/work_sizes.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "backends/cuda/runtime/api.hpp"

namespace moiety::cuda {
namespace {

constexpr int kMinStages = 3;
constexpr int kNarrowRows = 32;
constexpr std::int64_t kRoomInL2 = 12 << 20;

/// Of one warpgroup's weights.
int k_tile_bytes(const TileShape& shape, const GemmParams& gemm) {
  return gemm.is_packed() ? shape.m_tiles * gemm.packed.bytes : shape.warpgroup_rows() * kSmemRowBytes;
}

int parts_of(const TileShape& shape, const GemmParams& gemm, int warpgroups) {
  return ceil_div(gemm.features * (gemm.paired ? 2 : 1), warpgroups * shape.warpgroup_rows());
}

template <class Visit>
void for_each_gemm(ExpertsParams& params, Visit visit) {
  for (ExpertSet& set : params.sets) {
    for (GemmParams& gemm : set.gemms) {
      if (gemm.k > 0) visit(set, gemm);
    }
  }
}

/// What the host expects of one GEMM.
struct Tiles {
  std::int64_t tiles;
  std::int64_t tile_rows;
  std::int64_t shrinks;
};

/// About how many nanoseconds a part takes while `busy` SMs work. The constants are an H100's.
double time_of_part(const TileShape& shape, const GemmParams& gemm, int warpgroups, Tiles load, std::int64_t busy) {
  constexpr double kBytesOfGpu = 3000;  // in each nanosecond
  constexpr double kBytesOfSm = 60;
  constexpr double kPartLatency = 900;
  const auto rows = static_cast<double>(load.tile_rows);
  const double work = shape.m_tiles * (40 + rows);
  const double waiting = 50 + 2 * rows;  // latency, which other warpgroups hide
  const double multiplying = gemm.k_tiles() * (warpgroups * work + waiting / warpgroups) + kPartLatency;
  // With fewer weight rows a stage holds more k-tiles, and DRAM is faster with longer runs of a plain row.
  const bool has_long_rows = !gemm.is_packed() && !gemm.is_fp8() && gemm.k_tiles() >= kMaxStageKTiles;
  const double scatter = has_long_rows ? 1 + 0.05 * (warpgroups - 1) : 1;
  const double reading = scatter * gemm.k_tiles() * warpgroups * k_tile_bytes(shape, gemm) /
                         std::min(kBytesOfSm, kBytesOfGpu / static_cast<double>(busy));
  return std::max(multiplying, reading);
}

// Fewer warpgroups spread a short batch over more SMs, and leave fewer SMs idle in the last wave.
int choose_warpgroups(const TileShape& shape, const GemmParams& gemm, Tiles load, int sms) {
  constexpr double kWorthwhile = 0.97;
  constexpr double kRefillTime = 1500;  // a short second wave has no other work to hide its latency behind
  const auto time_with = [&](int warpgroups) {
    const std::int64_t parts = load.tiles * parts_of(shape, gemm, warpgroups);
    // Shrinks occupy SMs too. That matters where a few more work ids make a second wave.
    const std::int64_t work_ids = parts + (parts <= sms ? load.shrinks : 0);
    const std::int64_t rounds = work_ids / sms;
    const std::int64_t rest = work_ids % sms;
    const double refill = rounds == 1 && rest > 0 ? kRefillTime : 0;
    return refill + static_cast<double>(rounds) * time_of_part(shape, gemm, warpgroups, load, sms) +
           (rest > 0 ? time_of_part(shape, gemm, warpgroups, load, rest) : 0);
  };
  int best = shape.warpgroups;
  for (int warpgroups = best / 2; warpgroups > 0 && shape.m_tiles == 1; warpgroups /= 2) {
    if (time_with(warpgroups) < kWorthwhile * time_with(best)) best = warpgroups;
  }
  return best;
}

// A work id should last as long as the scheduler takes to prepare the next, provided that leaves several for each SM.
WorkCut cut_of(const TileShape& shape, const GemmParams& gemm, Tiles load, int sms) {
  constexpr int kWorkIdsPerSm = 6;
  constexpr double kWorkIdTime = 4000;
  const int warpgroups = choose_warpgroups(shape, gemm, load, sms);
  const int parts = parts_of(shape, gemm, warpgroups);
  const auto lasting = static_cast<std::int64_t>(kWorkIdTime / time_of_part(shape, gemm, warpgroups, load, sms));
  const std::int64_t most_parts = std::min(lasting, load.tiles * parts / sms / kWorkIdsPerSm);
  const auto work_ids = static_cast<int>(ceil_div(parts, std::max<std::int64_t>(most_parts, 1)));
  return {warpgroups, parts, ceil_div(parts, work_ids), work_ids};
}

std::int64_t expected_tiles(const TileShape& shape, const ExpertSet& set, std::int64_t rows, Spread spread) {
  const std::int64_t even =
      std::max({std::min<std::int64_t>(rows, set.experts), rows / shape.tile_rows, std::int64_t{1}});
  if (spread == kEven || set.experts == 0) return even;
  return std::clamp<std::int64_t>(set.top_k * ceil_div(rows, set.top_k * shape.tile_rows), 1, even);
}

}  // namespace

void size_stages(const TileShape& shape, int shared_bytes, int bytes_before_stages, ExpertsParams& params) {
  constexpr int kAlignment = 1024;
  // Where the GPU has some to spare, this lets a block start while a block of the plan is still on its SM.
  const int left_for_neighbours = shared_bytes > kLeastSharedBytes ? 3 << 10 : 0;
  const int room = shared_bytes - bytes_before_stages - left_for_neighbours;
  int bytes = std::min(shape.stage_kb << 10, room / kMinStages / kAlignment * kAlignment);
  bytes =
      std::max(bytes, round_up(params.rank_chunks_per_shrink, 4) * kChunkTileBytes + shape.tile_rows * kSmemRowBytes);
  for_each_gemm(params, [&](const ExpertSet& /*set*/, const GemmParams& gemm) {
    const auto with_tokens = [&](int warpgroup_bytes) {
      return std::max(gemm.cuts[kEven].warpgroups, gemm.cuts[kCrowded].warpgroups) * warpgroup_bytes +
             shape.tile_rows * kSmemRowBytes;
    };
    bytes = std::max(bytes, with_tokens(shape.warpgroup_rows() * kSmemRowBytes));
    if (gemm.is_packed()) bytes = std::max(bytes, shape.k_tiles_at_once() * with_tokens(k_tile_bytes(shape, gemm)));
  });
  params.tile_rows = shape.tile_rows;
  params.stages.count = std::min(room / round_up(bytes, kAlignment), kMaxStages);
  params.stages.bytes = room / params.stages.count / kAlignment * kAlignment;
}

void size_work(const TileShape& shape, std::int64_t pairs, int sms, ExpertsParams& params) {
  constexpr int kUsualAdapters = 8;
  const ExpertSet& routed = params.sets[kRouted];
  params.max_crowded_tiles = static_cast<int>(
      std::sqrt(expected_tiles(shape, routed, pairs, kEven) * expected_tiles(shape, routed, pairs, kCrowded)));
  std::int64_t rank_chunks = 0;
  for_each_gemm(params, [&](const ExpertSet& set, GemmParams& gemm) {
    const std::int64_t rows = &set == &routed ? pairs : set.rows;
    for (const Spread spread : {kEven, kCrowded}) {
      const std::int64_t tiles = expected_tiles(shape, set, rows, spread);
      // Beside a wide tile of packed weights a shrink is soon over, and making room for it costs more than it gains.
      const bool counts = params.slots.any() && (!gemm.is_packed() || shape.tile_rows <= kNarrowRows);
      const std::int64_t shrinks = counts ? tiles * (gemm.paired ? 2 : 1) : 0;
      gemm.cuts[spread] = cut_of(shape, gemm, {tiles, rows / tiles, shrinks}, sms);
    }
    rank_chunks =
        std::max(rank_chunks, std::min<std::int64_t>(rows, set.experts * kUsualAdapters) + rows / shape.tile_rows);
  });
  // One SM reads A slowly, so the shrinks should spread over most of them.
  const int shrinks = ceil_div(2 * sms, 3);
  params.rank_chunks_per_shrink = static_cast<int>(
      std::bit_floor<unsigned>(std::clamp<std::int64_t>(ceil_div(rank_chunks, shrinks), 1, kMaxRankChunksPerShrink)));
  params.rows_per_shrink =
      static_cast<int>(std::min<std::int64_t>(ceil_div(pairs, shrinks), kMaxRankChunksPerShrink * kMaxTileRows));
  // About the time that the scheduler needs to have the next work ready.
  params.claim_lead_stages = shape.tile_rows <= kNarrowRows ? 1 : 3;
  // A slab's rows serve one expert, so shrinking them just ahead of its GEMM saves reading them from DRAM twice.
  // Shrinks are bound by DRAM and a long batch's GEMMs are not, so there the two are mixed. In a shorter batch the
  // GEMMs would lose more by waiting for the shrinks.
  constexpr int kMixingLead = 4;
  const GemmParams& up = routed.gemms[kUpPhase];
  const bool untransformed = up.transformed.rows == nullptr;
  const bool rereads = routed.lookup.slab_counts && untransformed && pairs * up.k * 2 > kRoomInL2;
  const bool is_long = untransformed && expected_tiles(shape, routed, pairs, kEven) > sms && shape.m_tiles > 1;
  params.shrink_lead[kDownPhase] = is_long ? kMixingLead : kMaxPlanBlocks;
  params.shrink_lead[kUpPhase] = rereads ? 1 : params.shrink_lead[kDownPhase];
}

}  // namespace moiety::cuda
