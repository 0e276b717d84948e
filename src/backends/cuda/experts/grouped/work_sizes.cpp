#include "backends/cuda/experts/grouped/work_sizes.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "backends/cuda/runtime/api.hpp"

namespace moiety::cuda {
namespace {

constexpr int kFewestStages = 3;
constexpr int kNarrowRows = 32;
constexpr std::int64_t kRoomInL2 = 12 << 20;

/// Of one group's weights.
int slice_bytes(const TileShape& shape, const Product& product) {
  return product.has_records() ? shape.blocks * product.records.bytes : shape.group_rows() * kSliceRowBytes;
}

int parts_of(const TileShape& shape, const Product& product, int groups) {
  return ceil_div(product.features * (product.paired ? 2 : 1), groups * shape.group_rows());
}

template <class Visit>
void for_each_product(Job& job, Visit visit) {
  for (Bank& bank : job.banks) {
    for (Product& product : bank.products) {
      if (product.depth > 0) visit(bank, product);
    }
  }
}

/// A product's expected tiles.
struct Tiles {
  std::int64_t tiles;
  std::int64_t tile_rows;
  std::int64_t shrinks;
};

/// About how many nanoseconds a part takes while `busy` SMs work. The constants are an H100's.
double time_of_part(const TileShape& shape, const Product& product, int groups, Tiles load, std::int64_t busy) {
  constexpr double kBytesOfGpu = 3000;  // in each nanosecond
  constexpr double kBytesOfSm = 60;
  constexpr double kPartLatency = 900;
  const auto rows = static_cast<double>(load.tile_rows);
  const double work = shape.blocks * (40 + rows);
  const double waiting = 50 + 2 * rows;  // which other groups fill
  const double multiplying = product.slices() * (groups * work + waiting / groups) + kPartLatency;
  // Fewer rows make deeper steps, and memory is faster with longer runs of a plain row.
  const bool has_long_rows = !product.has_records() && !product.is_fp8() && product.slices() >= kMostStepSlices;
  const double scatter = has_long_rows ? 1 + 0.05 * (groups - 1) : 1;
  const double reading = scatter * product.slices() * groups * slice_bytes(shape, product) /
                         std::min(kBytesOfSm, kBytesOfGpu / static_cast<double>(busy));
  return std::max(multiplying, reading);
}

// Fewer groups spread a short batch over more SMs, and leave fewer idle in the last round.
int choose_groups(const TileShape& shape, const Product& product, Tiles load, int sms) {
  constexpr double kWorthwhile = 0.97;
  constexpr double kRefillTime = 1500;  // a short second round has no other work to hide its latency behind
  const auto time_with = [&](int groups) {
    const std::int64_t parts = load.tiles * parts_of(shape, product, groups);
    // Shrinks hold SMs too. That matters where a few more tickets make a second round.
    const std::int64_t tickets = parts + (parts <= sms ? load.shrinks : 0);
    const std::int64_t rounds = tickets / sms;
    const std::int64_t rest = tickets % sms;
    const double refill = rounds == 1 && rest > 0 ? kRefillTime : 0;
    return refill + static_cast<double>(rounds) * time_of_part(shape, product, groups, load, sms) +
           (rest > 0 ? time_of_part(shape, product, groups, load, rest) : 0);
  };
  int best = shape.groups;
  for (int groups = best / 2; groups > 0 && shape.blocks == 1; groups /= 2) {
    if (time_with(groups) < kWorthwhile * time_with(best)) best = groups;
  }
  return best;
}

// A ticket should outlast the scheduler's work on the next, as long as that leaves several for each SM.
TicketCut cut_of(const TileShape& shape, const Product& product, Tiles load, int sms) {
  constexpr int kTicketsForEachSm = 6;
  constexpr double kTicketTime = 4000;
  const int groups = choose_groups(shape, product, load, sms);
  const int parts = parts_of(shape, product, groups);
  const auto lasting = static_cast<std::int64_t>(kTicketTime / time_of_part(shape, product, groups, load, sms));
  const std::int64_t most_parts = std::min(lasting, load.tiles * parts / sms / kTicketsForEachSm);
  const auto tickets = static_cast<int>(ceil_div(parts, std::max<std::int64_t>(most_parts, 1)));
  return {groups, parts, ceil_div(parts, tickets), tickets};
}

std::int64_t expected_tiles(const TileShape& shape, const Bank& bank, std::int64_t rows, Spread spread) {
  const std::int64_t even =
      std::max({std::min<std::int64_t>(rows, bank.experts), rows / shape.tile_rows, std::int64_t{1}});
  if (spread == kEven || bank.experts == 0) return even;
  return std::clamp<std::int64_t>(bank.top_k * ceil_div(rows, bank.top_k * shape.tile_rows), 1, even);
}

}  // namespace

void size_stages(const TileShape& shape, int shared_bytes, int bytes_before_stages, Job& job) {
  constexpr int kAlignment = 1024;
  // Where there is some to spare, it lets a block start beside those of the plan.
  const int left_for_neighbours = shared_bytes > kLeastSharedBytes ? 3 << 10 : 0;
  const int room = shared_bytes - bytes_before_stages - left_for_neighbours;
  int bytes = std::min(shape.stage_kb << 10, room / kFewestStages / kAlignment * kAlignment);
  bytes = std::max(bytes, round_up(job.strips_per_shrink, 4) * kStripSliceBytes + shape.tile_rows * kSliceRowBytes);
  for_each_product(job, [&](const Bank& /*bank*/, const Product& product) {
    const auto with_tokens = [&](int group_bytes) {
      return std::max(product.cuts[kEven].groups, product.cuts[kCrowded].groups) * group_bytes +
             shape.tile_rows * kSliceRowBytes;
    };
    bytes = std::max(bytes, with_tokens(shape.group_rows() * kSliceRowBytes));
    if (product.has_records()) bytes = std::max(bytes, shape.batch_slices() * with_tokens(slice_bytes(shape, product)));
  });
  job.tile_rows = shape.tile_rows;
  job.stages.count = std::min(room / round_up(bytes, kAlignment), kMaxStages);
  job.stages.bytes = room / job.stages.count / kAlignment * kAlignment;
}

void size_tickets(const TileShape& shape, std::int64_t pairs, int sms, Job& job) {
  constexpr int kUsualAdapters = 8;
  const Bank& routed = job.banks[kRouted];
  job.most_crowded_tiles = static_cast<int>(
      std::sqrt(expected_tiles(shape, routed, pairs, kEven) * expected_tiles(shape, routed, pairs, kCrowded)));
  std::int64_t strips = 0;
  for_each_product(job, [&](const Bank& bank, Product& product) {
    const std::int64_t rows = &bank == &routed ? pairs : bank.rows;
    for (const Spread spread : {kEven, kCrowded}) {
      const std::int64_t tiles = expected_tiles(shape, bank, rows, spread);
      const std::int64_t shrinks = job.slots.any() ? tiles * (product.paired ? 2 : 1) : 0;
      product.cuts[spread] = cut_of(shape, product, {tiles, rows / tiles, shrinks}, sms);
    }
    strips = std::max(strips, std::min<std::int64_t>(rows, bank.experts * kUsualAdapters) + rows / shape.tile_rows);
  });
  // One SM reads A slowly, so the shrinks should spread over all.
  const int shrinks = ceil_div(2 * sms, 3);
  job.strips_per_shrink = static_cast<int>(
      std::bit_floor<unsigned>(std::clamp<std::int64_t>(ceil_div(strips, shrinks), 1, kMaxStripsPerShrink)));
  job.rows_per_shrink =
      static_cast<int>(std::min<std::int64_t>(ceil_div(pairs, shrinks), kMaxStripsPerShrink * kMostTileRows));
  // About the time that the scheduler needs to have the next work ready.
  job.steps_of_notice = shape.tile_rows <= kNarrowRows ? 1 : 3;
  // A slab's rows serve one expert, so shrinking just ahead of its multiplies saves reading them twice. Elsewhere that
  // gains less than the multiplies lose by waiting.
  const Product& up = routed.products[kUpPhase];
  const bool rereads = routed.lookup.slab_counts && up.operand.rows == nullptr && pairs * up.depth * 2 > kRoomInL2;
  job.shrink_lead[kUpPhase] = rereads ? 1 : kMaxPlanBlocks;
  job.shrink_lead[kDownPhase] = kMaxPlanBlocks;
}

HeadStart head_start_of(const Job& job) {
  const Bank& bank = job.banks[kRouted];
  const Product& up = bank.products[kUpPhase];
  if (up.depth == 0) return {};
  const Records& records = up.records;
  const int block_bytes = records.slices * records.bytes;
  HeadStart head = up.has_records()
                       ? HeadStart{.weights = {{reinterpret_cast<const char*>(records.data)},
                                               std::int64_t{records.blocks} * block_bytes,
                                               block_bytes},
                                   .matrices = 1,
                                   .rows = records.blocks,
                                   .row_bytes = block_bytes}
                       : HeadStart{up.weights, up.paired ? 2 : 1, up.features, up.depth * (up.is_fp8() ? 1 : 2)};
  // It holds up the plan's own loads, which pays only where the rest of the call is bound by memory.
  const std::int64_t bytes = up.has_records() ? 5 << 20 : 20 << 20;
  const std::int64_t share = bytes / bank.rows / head.matrices / head.rows;
  head.row_bytes = static_cast<int>(std::min<std::int64_t>(share, head.row_bytes) / 256 * 256);
  return head;
}

}  // namespace moiety::cuda
