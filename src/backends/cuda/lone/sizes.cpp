#include "backends/cuda/lone/sizes.hpp"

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

/// Gives blocks more parts, those with the least to read first, until there are at most `most_blocks`.
void cut_products(const Job& job, int most_blocks, LoneProducts& launch) {
  for_each_product(job, launch.phase, [&](int bank, const Product& product) {
    launch.cuts[bank] = {.blocks = lone_parts(product), .parts_per_block = 1};
  });
  while (launch.blocks(job) > most_blocks) {
    int lightest = kNone;
    std::int64_t least_bytes = INT64_MAX;
    for_each_product(job, launch.phase, [&](int bank, const Product& product) {
      const LoneCut& cut = launch.cuts[bank];
      const std::int64_t bytes = std::int64_t{cut.parts_per_block + 1} * product.slices() * slice_bytes(product);
      if (cut.blocks > 1 && bytes < least_bytes) lightest = bank, least_bytes = bytes;
    });
    if (lightest == kNone) return;
    LoneCut& cut = launch.cuts[lightest];
    cut.blocks = ceil_div(lone_parts(job.banks[lightest].products[launch.phase]), ++cut.parts_per_block);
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

}  // namespace

std::optional<LoneProducts> size_lone_products(const Job& job, Phase phase, const LoneSums& sums, const Gpu& gpu) {
  constexpr int kLeftForNeighbours = 10 << 10;
  constexpr int kMostShrinkingBlocks = 4;
  const Product& routed = job.banks[kRouted].products[phase];
  const int room_of_sm = gpu.shared_bytes + kReservedForBlock - kLeftForNeighbours;
  const bool adapts = job.slots.any() && routed.strips_per_row > 0;
  // Plain weights wait only for memory. Quantised ones also need warps, to decode or to scale.
  for (int most = routed.has_records() || routed.is_fp8() ? kLoneMostBlocks : 1; most > 0; --most) {
    LoneProducts launch{.phase = phase, .pairs = lone_pairs(job), .sums = sums};
    launch.shrinking_blocks = !adapts ? 0 : routed.paired ? 2 : 1;
    cut_products(job, most * gpu.sms, launch);
    const int on_each_sm = ceil_div(launch.blocks(job), gpu.sms);
    if (adapts) {
      const int spare = (on_each_sm * gpu.sms - launch.blocks(job)) / launch.pairs;
      launch.shrinking_blocks = std::min(launch.shrinking_blocks + spare, kMostShrinkingBlocks);
    }
    // A block takes its whole share of the SM, or else some SMs would get more blocks than others.
    launch.shared_bytes = (room_of_sm / on_each_sm - kReservedForBlock) / kAlignment * kAlignment;
    if (!cut_stages(job, launch.shared_bytes - kLoneHeaderBytes - size_token(job, launch), launch)) continue;
    return launch;
  }
  return std::nullopt;
}

}  // namespace moiety::cuda
