#include "backends/cuda/experts/gemv/work_sizes.hpp"

#include <algorithm>

namespace moiety::cuda {
namespace {

constexpr int kAlignment = 1024;
constexpr int kReservedForBlock = 1024;  // by the driver

int slice_bytes(const Product& product) {
  return product.has_records() ? product.records.bytes : kLonePartRows * kSliceRowBytes;
}

template <class Visit>
void for_each_product(const Job& job, Phase phase, Visit visit) {
  for (int bank = 0; bank < kBanks; ++bank) {
    if (job.banks[bank].experts > 0) visit(bank, job.banks[bank].products[phase]);
  }
}

/// Gives teams more parts, those with the least to read first, until there are at most `most_teams`.
void cut_products(const Job& job, int most_teams, LoneProducts& launch) {
  for_each_product(job, launch.phase, [&](int bank, const Product& product) {
    launch.cuts[bank] = {.teams = lone_parts(product), .parts_per_team = 1};
  });
  while (launch.teams(job) > most_teams) {
    int lightest = kNone;
    std::int64_t least_bytes = INT64_MAX;
    for_each_product(job, launch.phase, [&](int bank, const Product& product) {
      const LoneCut& cut = launch.cuts[bank];
      const std::int64_t bytes = std::int64_t{cut.parts_per_team + 1} * product.slices() * slice_bytes(product);
      if (cut.teams > 1 && bytes < least_bytes) lightest = bank, least_bytes = bytes;
    });
    if (lightest == kNone) return;
    LoneCut& cut = launch.cuts[lightest];
    cut.teams = ceil_div(lone_parts(job.banks[lightest].products[launch.phase]), ++cut.parts_per_team);
  }
}

/// Sets `input_bytes`, and returns the bytes of the input and the operand.
int size_token(const Job& job, LoneProducts& launch) {
  int operand_bytes = 0;
  for_each_product(job, launch.phase, [&](int /*bank*/, const Product& product) {
    launch.input_bytes = std::max(launch.input_bytes, round_up(product.depth, kFp8SliceDepth) * 2);
    if (product.is_fp8() || product.records.order != nullptr) {
      operand_bytes = std::max(operand_bytes, product.slices() * kSliceRowBytes);
    }
  });
  // wgmma reads a little past a vector, and a shrink past its last strip.
  return std::max(launch.input_bytes + operand_bytes + kSliceRowBytes, (kLoneStrips - 1) * kStripSliceBytes);
}

/// Returns false if `room` is too small.
bool cut_stages(const Job& job, int room, LoneProducts& launch) {
  constexpr int kFewestStages = 3;
  const auto step_unit = [](const Product& product) { return product.has_records() ? 2 : 1; };
  int bytes = kLoneStrips * kStripSliceBytes;
  for_each_product(job, launch.phase, [&](int bank, const Product& product) {
    const int unit = step_unit(product);
    const int longest = product.has_records() ? 8 : 4;
    const int fitting = room / kFewestStages / kAlignment * kAlignment / slice_bytes(product);
    int slices = std::max(std::min({longest, fitting, product.slices()}) / unit * unit, unit);
    if (slices > 4 && product.has_records()) slices = slices / 4 * 4;
    launch.cuts[bank].step_slices = slices;
    bytes = std::max(bytes, round_up(slices * slice_bytes(product), kAlignment));
  });
  launch.stages = {std::min(room / bytes, kMaxStages), bytes};
  return launch.stages.count >= 2;
}

/// Short phases share each SM, so that down has its weights when up ends. Long ones gain more from deep stages.
bool phases_share_sms(const Job& job) {
  constexpr std::int64_t kMostBytes = 32 << 20;
  std::int64_t bytes = 0;
  for_each_product(job, kUpPhase, [&](int bank, const Product& product) {
    bytes += std::int64_t{job.banks[bank].rows} * lone_parts(product) * product.slices() * slice_bytes(product);
  });
  return bytes <= kMostBytes;
}

}  // namespace

std::optional<LoneProducts> size_lone_products(const Job& job, Phase phase, const LoneMail& mail, const Gpu& gpu) {
  constexpr int kLeftForNeighbours = 10 << 10;
  constexpr int kMostShrinkingTeams = 4;
  constexpr int kPercentForUp = 53;  // over half, or else some SMs would get two of its blocks
  const Product& routed = job.banks[kRouted].products[phase];
  const bool shares = phases_share_sms(job);
  const int percent = !shares ? 100 : phase == kUpPhase ? kPercentForUp : 100 - kPercentForUp;
  const int room = (gpu.shared_bytes + kReservedForBlock - kLeftForNeighbours) * percent / 100 - kReservedForBlock;
  const bool adapts = job.slots.any() && routed.strips_per_row > 0;
  // Plain weights wait only for memory. Quantised ones also need warps, to decode or to scale.
  const int most_teams = routed.has_records() ? kLoneMostTeams : !routed.is_fp8() ? 1 : shares ? kLoneMostTeams : 2;
  for (int most = most_teams; most > 0; --most) {
    LoneProducts launch{.phase = phase, .pairs = lone_pairs(job), .mail = mail};
    launch.shrinking_teams = !adapts ? 0 : routed.paired ? 2 : 1;
    cut_products(job, most * gpu.sms, launch);
    launch.teams_per_block = ceil_div(launch.teams(job), gpu.sms);
    if (adapts) {
      const int spare = (launch.teams_per_block * gpu.sms - launch.teams(job)) / launch.pairs;
      launch.shrinking_teams = std::min(launch.shrinking_teams + spare, kMostShrinkingTeams);
    }
    launch.blocks = std::min(launch.teams(job), gpu.sms);
    launch.team_bytes = room / launch.teams_per_block / kAlignment * kAlignment;
    if (launch.teams_per_block <= kLoneMostTeams &&
        cut_stages(job, launch.team_bytes - kLoneHeaderBytes - size_token(job, launch), launch)) {
      return launch;
    }
  }
  return std::nullopt;
}

}  // namespace moiety::cuda
