// The warp that draws tickets and turns them into work, and the warp that announces finished work.
//
// Tickets run through the up phase and then the down phase. Within a phase, shrinks run `Job::shrink_lead` plan blocks
// ahead of the multiplies: early enough to be done in time, and close enough to share their tokens in L2.
// Work waits only for earlier tickets, which running blocks hold, so nothing can deadlock.
#pragma once

#include "backends/cuda/experts/grouped/queues.cuh"

namespace moiety::cuda {

template <class Shape>
class Scheduler {
 public:
  __device__ Scheduler(const Job& job, Queues& queues) : job_(job), queues_(queues) {}

  __device__ void run() {
    int ticket = draw();
    read_plan();
    for (int parity = 0; post(first_lane(ticket)); parity ^= 1) {
      // Drawing early would take work from blocks that are free sooner.
      queues_.wanted.wait(parity);
      ticket = draw();
    }
  }

 private:
  __device__ int draw() const { return lane_index() == 0 ? atomicAdd(&job_.plan.tickets[job_.first_phase], 1) : 0; }

  // Lane i keeps plan block i, and where its tickets begin.
  __device__ void read_plan() {
    const int lane = lane_index();
    has_unchecked_ = job_.slots.any() && job_.slots.pool.has_unchecked();
    block_ = lane < job_.plan.blocks ? job_.plan.summaries[lane] : PlanBlock{};
    const int tiles = __reduce_add_sync(kAllLanes, block_.bank == kRouted ? block_.tiles : 0);
    spread_ = tiles <= job_.most_crowded_tiles ? kCrowded : kEven;
    int total = 0;
#pragma unroll
    for (int phase = 0; phase < kPhases; ++phase) {
      const bool runs = phase >= job_.first_phase && phase <= job_.last_phase;
      const int shrinks = runs ? block_.shrinks[phase] : 0;
      const int multiplies = runs ? block_.tiles * job_.banks[block_.bank].products[phase].cuts[spread_].tickets : 0;
      const int shrinks_so_far = inclusive_sum(shrinks);
      const int multiplies_before = inclusive_sum(multiplies) - multiplies;
      const int lead = job_.shrink_lead[phase];
      first_shrink_ticket_[phase] =
          total + shrinks_so_far - shrinks + from_lane(max(lane - lead, 0), multiplies_before);
      first_multiply_ticket_[phase] =
          total + multiplies_before + from_lane(min(lane + lead, kWarpSize - 1), shrinks_so_far);
      total = last_lane(first_multiply_ticket_[phase] + multiplies);
      phase_end_[phase] = total;
    }
  }

  /// Returns false when there are no more tickets.
  __device__ bool post(int ticket) {
    if (ticket >= phase_end_[kDownPhase]) {
      next_work().kind = WorkKind::kNoMore;
      announce();
      return false;
    }
    const int phase = ticket >= phase_end_[kUpPhase] ? kDownPhase : kUpPhase;
    const int shrink = ticket - of_phase(first_shrink_ticket_, phase);
    if (const unsigned found = __ballot_sync(kAllLanes, shrink >= 0 && shrink < of_phase(block_.shrinks, phase))) {
      const int lane = __ffs(found) - 1;
      post_shrink(from_lane(lane, block_.bank), phase, from_lane(lane, block_.first_shrink + shrink));
    } else {
      const int multiply = ticket - of_phase(first_multiply_ticket_, phase);
      const int lane = __popc(__ballot_sync(kAllLanes, multiply >= 0)) - 1;
      post_multiplies(from_lane(lane, block_.bank), phase, from_lane(lane, block_.first_tile),
                      from_lane(lane, multiply));
    }
    return true;
  }

  __device__ void post_shrink(int bank, int phase, int index) {
    const Shrink shrink = job_.plan.shrinks[phase][index];
    const Tile tile = job_.plan.tiles[shrink.tile];
    const Product& product = job_.banks[bank].products[phase];
    const int strips = min(of_phase(tile.strips, phase) - shrink.first_strip, tile.strips_per_shrink(phase));
    StripSource source{};
    if (lane_index() < strips) source = locate<true>(product, tile, shrink.first_strip + lane_index());
    // Only the rows of these strips' adapters take part.
    const int low = first_lane(source.low);
    const int high = from_lane(strips - 1, source.high);
    source.low -= low;
    source.high -= low;
    Work& work = next_work();
    if (lane_index() < kMaxStripsPerShrink) work.shrunk_strips[lane_index()] = source;
    if (lane_index() == 0) {
      describe(work, WorkKind::kShrink, bank, phase, shrink.tile, tile);
      work.first_row = tile.first_row + low;
      work.rows = high - low;
      work.strips = strips;
      // Strips and rows take only their own room, so that few of them make a deep step.
      work.token_pitch = round_up(high - low, Shape::kWidthStep) * kSliceRowBytes;
      const int read_past = (-strips & 3) * kStripSliceBytes;  // by warps without a strip
      work.base = {
          ceil_div(product.depth, kSliceDepth),
          min((job_.stages.bytes - read_past) / (strips * kStripSliceBytes + work.token_pitch), kMostStepSlices)};
      work.notice_slice = notice_slice(work);
    }
    announce();
  }

  // A ticket has several parts where one would be over before the next is ready.
  __device__ void post_multiplies(int bank, int phase, int first_tile, int index) {
    const Product& product = job_.banks[bank].products[phase];
    const TicketCut cut = product.cuts[spread_];
    const int tickets = cut.tickets;
    int tile_index = first_tile + index / tickets;
    int ticket = index % tickets;
    Tile tile = job_.plan.tiles[tile_index];
    if (tile.siblings > 1) {
      // The tiles of an expert take turns at each block of weights, so that they share it in L2.
      const int turn = index - (tile.first_sibling - first_tile) * tickets;
      const int first = turn / (kTilesInTurn * tickets) * kTilesInTurn;
      const int tiles = min(tile.siblings - first, kTilesInTurn);
      tile_index = tile.first_sibling + first + (turn - first * tickets) % tiles;
      ticket = (turn - first * tickets) / tiles;
      tile = job_.plan.tiles[tile_index];
    }
    const int strips = of_phase(tile.strips, phase);
    const int first_part = ticket * cut.parts_per_ticket;
    const int end_part = min(first_part + cut.parts_per_ticket, cut.parts);
    const bool quantized = Shape::kTakesQuantized && (Shape::kFp8Tokens ? product.is_fp8() : product.has_records());
    const int token_pitch = round_up(tile.rows, 16) * kSliceRowBytes;
    const int tile_slices = tile_step(cut, token_pitch);
    const Run base = quantized
                         ? Run{product.slices(), quantized_step(product, cut, token_pitch)}
                         : Run{(ceil_div(product.depth, kSliceDepth) + tile_slices - 1) & -tile_slices, tile_slices};
    const Run expand{ceil_div(strips, kStripsPerSlice), tile_slices};
    StripSource source{};
    for (int part = first_part; part < end_part; ++part) {
      Work& work = next_work();
      if (lane_index() == 0) {
        describe(work, WorkKind::kMultiply, bank, phase, tile_index, tile);
        work.base = base;
        work.expand = expand;
        work.token_pitch = token_pitch;
        work.quantized = quantized;
        work.screens_b = has_unchecked_ && tile.rows > 1;
        work.groups = cut.groups;
        work.first_group = part * cut.groups;
        work.same_tile = part > first_part;
        work.notice_slice = part + 1 == end_part ? notice_slice(work) : -1;
      }
      announce();

      for (int first = 0; first < strips; first += kWarpSize, strip_at_.advance()) {
        if (part == first_part || strips > kWarpSize) {
          source = first + lane_index() < strips ? locate<false>(product, tile, first + lane_index()) : StripSource{};
        }
        queues_.strip_ring.wait_until_empty(strip_at_);
        queues_.strips[strip_at_.index][lane_index()] = source;
        queues_.strip_ring.full[strip_at_.index].arrive_as_warp();
      }
    }
  }

  __device__ void describe(Work& work, WorkKind kind, int bank, int phase, int tile_index, const Tile& tile) const {
    work.kind = kind;
    work.bank = bank;
    work.phase = phase;
    work.expert = tile.expert;
    work.first_row = tile.first_row;
    work.rows = tile.rows;
    work.expand = {0, 1};
    work.tile = tile_index;
    work.tile_shrinks = tile.shrinks(phase);
    work.same_tile = false;
    work.quantized = false;
    work.spread = spread_;
    work.streams = tile.siblings == 1;
  }

  /// How many slices of `slice_bytes`, weights and tokens together, make a step.
  __device__ int step_of(int slice_bytes) const {
    const bool fits = (lane_index() + 1) * slice_bytes <= job_.stages.bytes && lane_index() < kMostStepSlices;
    return __popc(__ballot_sync(kAllLanes, fits));
  }
  // A power of two, so that it divides a batch of strips.
  __device__ int tile_step(const TicketCut& cut, int token_pitch) const {
    return 1 << (31 - __clz(step_of(cut.groups * Shape::kGroupSliceBytes + token_pitch)));
  }
  __device__ int quantized_step(const Product& product, const TicketCut& cut, int token_pitch) const {
    const int group_bytes = Shape::kFp8Tokens ? Shape::kGroupSliceBytes : Shape::kBlocks * product.records.bytes;
    return step_of(cut.groups * group_bytes + token_pitch) & -Shape::kBatchSlices;
  }

  __device__ int notice_slice(const Work& work) const {
    const auto steps_of = [](Run run) { return ceil_div(run.slices, run.step_slices); };
    const int steps = steps_of(work.base);
    return min(max(steps + steps_of(work.expand) - job_.steps_of_notice, 0), steps - 1) * work.base.step_slices;
  }

  template <bool ForShrink>
  __device__ StripSource locate(const Product& product, const Tile& tile, int index) const {
    const Strip strip = product.strips[std::int64_t{tile.first_row} * product.strips_per_row + index];
    return source_of<ForShrink>(job_, product, tile.expert, strip, product.factors[strip.matrices == 2][strip.slot]);
  }

  __device__ Work& next_work() {
    queues_.work_ring.wait_until_empty(work_at_);
    return queues_.works[work_at_.index];
  }
  __device__ void announce() {
    queues_.work_ring.full[work_at_.index].arrive_as_warp();
    work_at_.advance();
  }

  static constexpr int kTilesInTurn = 16;  // more would push their own tokens out of L2

  const Job& job_;
  Queues& queues_;
  Cursor<Queues::kWorks> work_at_;
  Cursor<Queues::kStripBatches> strip_at_;
  PlanBlock block_;
  Spread spread_;
  bool has_unchecked_;
  int first_shrink_ticket_[kPhases];
  int first_multiply_ticket_[kPhases];
  int phase_end_[kPhases];
};

/// Tells other blocks of finished work. The fence that this needs takes a microsecond, which no other warp can spare.
__device__ inline void publish_results(const Job& job, Queues& queues) {
  queues.for_each_work([&](const Work& work, Cursor<Queues::kWorks> at) {
    queues.stored[at.index].wait(at.parity);
    Progress& progress = job.plan.progress[work.tile];
    int* counter = work.kind == WorkKind::kShrink ? &progress.shrunk[work.phase]
                   : work.phase == kUpPhase       ? &progress.activated
                                                  : nullptr;
    queues.work_ring.empty[at.index].arrive_as_warp();
    if (counter != nullptr && lane_index() == 0) ptx::increment_release(counter);
  });
}

}  // namespace moiety::cuda
