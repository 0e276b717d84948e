#include "backends/cuda/experts/gemv/work_sizes.hpp"

#include <algorithm>

namespace moiety::cuda {
namespace {

constexpr int kAlignment = 1024;
constexpr int kReservedForBlock = 1024;  // by the driver

int k_tile_bytes(const GemmParams& gemm) {
  return gemm.is_packed() ? gemm.packed.bytes : kGemvPartRows * kSmemRowBytes;
}

template <class Visit>
void for_each_gemm(const ExpertsParams& params, Phase phase, Visit visit) {
  for (int set = 0; set < kExpertSets; ++set) {
    if (params.sets[set].experts > 0) visit(set, params.sets[set].gemms[phase]);
  }
}

/// Gives teams more parts, those with the least to read first, until there are at most `most_teams`.
void cut_gemms(const ExpertsParams& params, int most_teams, GemvLaunch& launch) {
  for_each_gemm(params, launch.phase, [&](int set, const GemmParams& gemm) {
    launch.cuts[set] = {.teams = gemv_parts(gemm), .parts_per_team = 1};
  });
  while (launch.teams(params) > most_teams) {
    int lightest = kNone;
    std::int64_t least_bytes = INT64_MAX;
    for_each_gemm(params, launch.phase, [&](int set, const GemmParams& gemm) {
      const GemvCut& cut = launch.cuts[set];
      const std::int64_t bytes = std::int64_t{cut.parts_per_team + 1} * gemm.k_tiles() * k_tile_bytes(gemm);
      if (cut.teams > 1 && bytes < least_bytes) lightest = set, least_bytes = bytes;
    });
    if (lightest == kNone) return;
    GemvCut& cut = launch.cuts[lightest];
    cut.teams = ceil_div(gemv_parts(params.sets[lightest].gemms[launch.phase]), ++cut.parts_per_team);
  }
}

/// Sets `input_bytes`, and returns the bytes of the input and any transformed input.
int size_token(const ExpertsParams& params, GemvLaunch& launch) {
  int transformed_bytes = 0;
  for_each_gemm(params, launch.phase, [&](int /*set*/, const GemmParams& gemm) {
    launch.input_bytes = std::max(launch.input_bytes, round_up(gemm.k, kFp8TileK) * 2);
    if (gemm.is_fp8() || gemm.packed.order != nullptr) {
      transformed_bytes = std::max(transformed_bytes, gemm.k_tiles() * kSmemRowBytes);
    }
  });
  // wgmma reads a little past a vector, and a shrink reads past its last rank chunk, which may be in the last stage.
  return std::max(launch.input_bytes + transformed_bytes + kSmemRowBytes, (kGemvRankChunks - 1) * kChunkTileBytes);
}

/// Returns false if `room` is too small.
bool cut_stages(const ExpertsParams& params, int room, GemvLaunch& launch) {
  constexpr int kMinStages = 3;
  const auto k_tile_multiple = [](const GemmParams& gemm) { return gemm.is_packed() ? 2 : 1; };
  int bytes = kGemvRankChunks * kChunkTileBytes;
  for_each_gemm(params, launch.phase, [&](int set, const GemmParams& gemm) {
    const int unit = k_tile_multiple(gemm);
    const int longest = gemm.is_packed() ? 8 : 4;
    const int fitting = room / kMinStages / kAlignment * kAlignment / k_tile_bytes(gemm);
    int k_tiles = std::max(std::min({longest, fitting, gemm.k_tiles()}) / unit * unit, unit);
    if (k_tiles > 4 && gemm.is_packed()) k_tiles = k_tiles / 4 * 4;
    launch.cuts[set].stage_k_tiles = k_tiles;
    bytes = std::max(bytes, round_up(k_tiles * k_tile_bytes(gemm), kAlignment));
  });
  launch.stages = {std::min(room / bytes, kMaxStages), bytes};
  return launch.stages.count >= 2;
}

/// Short phases share each SM's shared memory, so that down has its first weights when up ends. Long ones gain more
/// from a deep pipeline.
bool phases_share_sms(const ExpertsParams& params) {
  constexpr std::int64_t kMaxBytes = 32 << 20;
  std::int64_t bytes = 0;
  for_each_gemm(params, kUpPhase, [&](int set, const GemmParams& gemm) {
    bytes += std::int64_t{params.sets[set].rows} * gemv_parts(gemm) * gemm.k_tiles() * k_tile_bytes(gemm);
  });
  return bytes <= kMaxBytes;
}

}  // namespace

std::optional<GemvLaunch> size_gemv(const ExpertsParams& params, Phase phase, bool names_adapters, const Gpu& gpu) {
  constexpr int kLeftForNeighbours = 10 << 10;
  constexpr int kMaxShrinkingTeams = 4;
  constexpr int kPercentForUp = 53;  // over half, or else some SMs would get two of its blocks
  const GemmParams& routed = params.sets[kRouted].gemms[phase];
  const bool shares = phases_share_sms(params);
  const int percent = !shares ? 100 : phase == kUpPhase ? kPercentForUp : 100 - kPercentForUp;
  const int room = (gpu.shared_bytes + kReservedForBlock - kLeftForNeighbours) * percent / 100 - kReservedForBlock;
  const bool adapts = names_adapters && routed.rank_chunks_per_row > 0;
  // Plain weights wait only for memory. Quantised ones also need more warps, to dequantise or to scale.
  const int most_teams = routed.is_packed() ? kGemvMaxTeams : !routed.is_fp8() ? 1 : shares ? kGemvMaxTeams : 2;
  for (int most = most_teams; most > 0; --most) {
    GemvLaunch launch{.phase = phase, .pairs = gemv_pairs(params)};
    launch.shrinking_teams = !adapts ? 0 : routed.paired ? 2 : 1;
    cut_gemms(params, most * gpu.sms, launch);
    launch.teams_per_block = ceil_div(launch.teams(params), gpu.sms);
    if (adapts) {
      const int spare = (launch.teams_per_block * gpu.sms - launch.teams(params)) / launch.pairs;
      launch.shrinking_teams = std::min(launch.shrinking_teams + spare, kMaxShrinkingTeams);
    }
    launch.blocks = std::min(launch.teams(params), gpu.sms);
    launch.team_bytes = room / launch.teams_per_block / kAlignment * kAlignment;
    if (launch.teams_per_block <= kGemvMaxTeams &&
        cut_stages(params, launch.team_bytes - kGemvHeaderBytes - size_token(params, launch), launch)) {
      return launch;
    }
  }
  return std::nullopt;
}

}  // namespace moiety::cuda
