#include "backends/cuda/job_sizes.hpp"

#include <algorithm>
#include <bit>

namespace moiety::cuda {
namespace {

constexpr int kFewestStages = 3;
constexpr int kNarrowRows = 32;
constexpr std::int64_t kRoomInL2 = 12 << 20;

bool has_records(const Product& product) { return product.records.codes != Codes::kNone; }

int weight_slice_bytes(const TileShape& shape, const Product& product) {
  return has_records(product) ? shape.weight_rows() / kRecordRows * product.records.slice_bytes()
                              : shape.weight_rows() * kSliceRowBytes;
}

int power_of_two_within(int value) { return static_cast<int>(std::bit_floor(static_cast<unsigned>(value))); }

StageSizes stages_of_up_to(int most_slices, const TileShape& shape, int room, Job& job) {
  const int tile_bytes = shape.weight_rows() * kSliceRowBytes;
  // Narrow tiles have room for tokens to spare, which lets a shrink take many slices in a step.
  StageSizes sizes{.weight_bytes = tile_bytes, .token_slices = shape.tile_rows <= kNarrowRows ? most_slices : 1};
  for (Bank& bank : job.banks) {
    for (Product& product : bank.products) {
      if (product.depth == 0) continue;
      const int slice_bytes = weight_slice_bytes(shape, product);
      const int slices = std::max(power_of_two_within(std::min(shape.step_bytes / slice_bytes, most_slices)),
                                  has_records(product) ? shape.fewest_record_slices() : 1);
      product.records.step_slices = slices;
      sizes.weight_bytes = std::max(sizes.weight_bytes, round_up(slices * slice_bytes, 1024));
      sizes.token_slices = std::max(sizes.token_slices, slices);
    }
  }
  sizes.tile_slices = power_of_two_within(std::min(sizes.weight_bytes / tile_bytes, sizes.token_slices));
  sizes.bytes = sizes.weight_bytes + sizes.token_slices * shape.tile_rows * kSliceRowBytes;
  sizes.count = std::min(room / sizes.bytes, kMaxStages);
  return sizes;
}

// A ticket should outlast the scheduler's work on the next, as long as that leaves several for each SM.
void size_tickets_of(const TileShape& shape, std::int64_t rows, int experts, int sms, Product& product) {
  constexpr int kTicketsForEachSm = 6;
  constexpr std::int64_t kTicketBytes = 96 << 10;
  constexpr int kProductsInAByte = 96;  // an SM makes as many in the time of a byte from memory
  const std::int64_t tiles = std::max({std::min<std::int64_t>(rows, experts), rows / shape.tile_rows, std::int64_t{1}});
  const int slices = has_records(product) ? product.records.walked_slices() : ceil_div(product.depth, kSliceDepth);
  const std::int64_t part_bytes =
      slices * std::max<std::int64_t>(weight_slice_bytes(shape, product),
                                      rows / tiles * shape.weight_rows() * kSliceDepth / kProductsInAByte);
  product.parts = ceil_div(product.features * (product.paired ? 2 : 1), shape.weight_rows());
  const std::int64_t most_parts = std::min(kTicketBytes / part_bytes, tiles * product.parts / sms / kTicketsForEachSm);
  product.tickets = static_cast<int>(ceil_div(product.parts, std::max<std::int64_t>(most_parts, 1)));
  product.parts_per_ticket = ceil_div(product.parts, product.tickets);
}

}  // namespace

void size_stages(const TileShape& shape, int room, Job& job) {
  job.tile_rows = shape.tile_rows;
  for (int slices = shape.step_slices; slices > 0; slices /= 2) {
    job.stages = stages_of_up_to(slices, shape, room, job);
    if (job.stages.count >= kFewestStages) return;
  }
}

void size_tickets(const TileShape& shape, std::int64_t pairs, int sms, Job& job) {
  std::int64_t input_bytes = 0;
  for (int index = 0; index < kBanks; ++index) {
    Bank& bank = job.banks[index];
    for (Product& product : bank.products) {
      if (product.depth > 0) size_tickets_of(shape, index == kRouted ? pairs : bank.rows, bank.experts, sms, product);
    }
    const std::int64_t tokens = index == kRouted ? std::min<std::int64_t>(job.tokens, pairs) : job.tokens;
    input_bytes = std::max(input_bytes, tokens * bank.products[kUpPhase].depth * 2);
  }
  job.strips_per_shrink = shape.tile_rows <= kNarrowRows ? 4 : kMaxStripsPerShrink;
  // About the time that the scheduler needs to have the next work ready.
  job.steps_of_notice = shape.tile_rows <= kNarrowRows ? 1 : 3;
  // Shrinking just ahead of the multiplies saves reading the input twice, which matters only if it does not stay in L2.
  job.shrink_lead[kUpPhase] = input_bytes > kRoomInL2 ? 1 : kMaxPlanBlocks;
  job.shrink_lead[kDownPhase] = kMaxPlanBlocks;
  // It pays where memory is the limit, most of all on an H200. With long tiles it costs a little.
  job.streams_weights = shape.tile_rows < kTileShapes[k144x256].tile_rows;
}

HeadStart head_start_of(const Job& job) {
  constexpr std::int64_t kBytes = 12 << 20;  // what memory delivers until the experts ask for their first weights
  const Bank& bank = job.banks[kRouted];
  const Product& up = bank.products[kUpPhase];
  if (up.depth == 0) return {};
  const Records& records = up.records;
  const int block_bytes = records.slices * records.bytes;
  HeadStart head = has_records(up) ? HeadStart{.weights = {{reinterpret_cast<const char*>(records.data)},
                                                           std::int64_t{records.blocks} * block_bytes,
                                                           block_bytes},
                                               .matrices = 1,
                                               .rows = records.blocks,
                                               .row_bytes = block_bytes}
                                   : HeadStart{up.weights, up.paired ? 2 : 1, up.features, up.depth * 2};
  const std::int64_t share = kBytes / bank.rows / head.matrices / head.rows;
  head.row_bytes = static_cast<int>(std::min<std::int64_t>(share, head.row_bytes) / 256 * 256);
  return head;
}

}  // namespace moiety::cuda
