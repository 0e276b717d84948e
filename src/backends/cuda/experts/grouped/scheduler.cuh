// The tile scheduler, a warp that claims work ids and turns them into `Work`, and the publisher warp.
//
// A work id stands for one shrink, or for a few parts of one tile's GEMM. The ids run through the up phase and then the
// down phase. Within a phase, shrinks run `ExpertsParams::shrink_lead` plan blocks ahead of the GEMMs: early enough to
// be done in time, and close enough to share their tokens in L2.
//
// The kernel cannot deadlock, even if only some of its blocks are resident. Ids are claimed in rising order, only by
// running blocks, and each block works through its own in order. A work waits only for lower ids of this launch, or for
// an earlier launch whose blocks have all started. So the lowest unfinished id can always go on.
#pragma once

#include "backends/cuda/experts/grouped/queues.cuh"

namespace moiety::cuda {

template <class Shape>
class Scheduler {
 public:
  __device__ Scheduler(const ExpertsParams& params, Queues& queues) : params_(params), queues_(queues) {}

  __device__ void run() {
    int work_id = claim_work_id();
    read_plan();
    for (int parity = 0; post(first_lane(work_id)); parity ^= 1) {
      // Claiming the next id at once would take work from blocks that will be free sooner.
      queues_.claim_next.wait(parity);
      work_id = claim_work_id();
    }
  }

 private:
  __device__ int claim_work_id() const {
    return lane_index() == 0 ? atomicAdd(&params_.plan.next_work_id[params_.first_phase], 1) : 0;
  }

  // Lane i keeps the summary of plan block i, and the first work ids of its shrinks and its GEMMs.
  __device__ void read_plan() {
    const int lane = lane_index();
    has_unchecked_ = params_.slots.any() && params_.slots.pool.has_unchecked();
    block_ = lane < params_.plan.blocks ? params_.plan.summaries[lane] : PlanBlock{};
    const int tiles = __reduce_add_sync(kAllLanes, block_.set == kRouted ? block_.tiles : 0);
    spread_ = tiles <= params_.max_crowded_tiles ? kCrowded : kEven;
    int total = 0;
#pragma unroll
    for (int phase = 0; phase < kPhases; ++phase) {
      const bool runs = phase >= params_.first_phase && phase <= params_.last_phase;
      const int shrinks = runs ? block_.shrinks[phase] : 0;
      const int gemms = runs ? block_.tiles * params_.sets[block_.set].gemms[phase].cuts[spread_].work_ids : 0;
      const int shrinks_so_far = inclusive_sum(shrinks);
      const int gemms_before = inclusive_sum(gemms) - gemms;
      const int lead = params_.shrink_lead[phase];
      first_shrink_id_[phase] = total + shrinks_so_far - shrinks + from_lane(max(lane - lead, 0), gemms_before);
      first_gemm_id_[phase] = total + gemms_before + from_lane(min(lane + lead, kWarpSize - 1), shrinks_so_far);
      total = last_lane(first_gemm_id_[phase] + gemms);
      phase_end_[phase] = total;
    }
  }

  /// Returns false if the id is past the last, having told the other warps to stop.
  __device__ bool post(int work_id) {
    if (work_id >= phase_end_[kDownPhase]) {
      next_work().kind = WorkKind::kNoMore;
      announce();
      return false;
    }
    const int phase = work_id >= phase_end_[kUpPhase] ? kDownPhase : kUpPhase;
    const int shrink = work_id - of_phase(first_shrink_id_, phase);
    if (const unsigned found = __ballot_sync(kAllLanes, shrink >= 0 && shrink < of_phase(block_.shrinks, phase))) {
      const int lane = __ffs(found) - 1;
      post_shrink(from_lane(lane, block_.set), phase, from_lane(lane, block_.first_shrink + shrink));
    } else {
      const int gemm_id = work_id - of_phase(first_gemm_id_, phase);
      const int lane = __popc(__ballot_sync(kAllLanes, gemm_id >= 0)) - 1;
      post_gemms(from_lane(lane, block_.set), phase, from_lane(lane, block_.first_tile), from_lane(lane, gemm_id));
    }
    return true;
  }

  __device__ void post_shrink(int set, int phase, int index) {
    const Shrink shrink = params_.plan.shrinks[phase][index];
    const Tile tile = params_.plan.tiles[shrink.tile];
    const GemmParams& gemm = params_.sets[set].gemms[phase];
    const int rank_chunks =
        min(of_phase(tile.rank_chunks, phase) - shrink.first_rank_chunk, tile.rank_chunks_per_shrink(phase));
    RankChunkSource source{};
    if (lane_index() < rank_chunks) source = locate<true>(gemm, tile, shrink.first_rank_chunk + lane_index());
    // Only the rows of these rank chunks' adapters take part.
    const int low = first_lane(source.low);
    const int high = from_lane(rank_chunks - 1, source.high);
    source.low -= low;
    source.high -= low;
    Work& work = next_work();
    if (lane_index() < kMaxRankChunksPerShrink) work.chunks_to_shrink[lane_index()] = source;
    if (lane_index() == 0) {
      describe(work, WorkKind::kShrink, set, phase, shrink.tile, tile);
      work.first_row = tile.first_row + low;
      work.rows = high - low;
      work.rank_chunks = rank_chunks;
      // Rank chunks and rows take only their own room, so with few of them a stage holds many k-tiles.
      work.token_pitch = round_up(high - low, Shape::kWidthStep) * kSmemRowBytes;
      // wgmma reads four rank chunks at once, so it may read this far past the last.
      const int read_past = Shape::kTransposed ? 0 : (-rank_chunks & 3) * kChunkTileBytes;
      work.base = {ceil_div(gemm.k, kTileK), min((params_.stages.bytes - read_past) /
                                                     (shrink_k_tile_bytes<Shape>(rank_chunks) + work.token_pitch),
                                                 kMaxStageKTiles)};
      work.claim_k_tile = claim_k_tile(work);
    }
    announce();
  }

  // A work id has several parts if a single one would be over before the scheduler had the next id ready.
  __device__ void post_gemms(int set, int phase, int first_tile, int index) {
    const GemmParams& gemm = params_.sets[set].gemms[phase];
    const WorkCut cut = gemm.cuts[spread_];
    const int work_ids = cut.work_ids;
    int tile_index = first_tile + index / work_ids;
    int work_id = index % work_ids;
    Tile tile = params_.plan.tiles[tile_index];
    if (tile.siblings > 1) {
      // Consecutive ids take the same weights to different tiles of the expert, so that they share them in L2.
      const int turn = index - (tile.first_sibling - first_tile) * work_ids;
      const int first = turn / (kTilesInTurn * work_ids) * kTilesInTurn;
      const int tiles = min(tile.siblings - first, kTilesInTurn);
      tile_index = tile.first_sibling + first + (turn - first * work_ids) % tiles;
      work_id = (turn - first * work_ids) / tiles;
      tile = params_.plan.tiles[tile_index];
    }
    const int rank_chunks = of_phase(tile.rank_chunks, phase);
    const int first_part = work_id * cut.parts_per_work_id;
    const int end_part = min(first_part + cut.parts_per_work_id, cut.parts);
    const bool quantized = Shape::kTakesQuantized && (Shape::kFp8Tokens ? gemm.is_fp8() : gemm.is_packed());
    const int token_pitch = round_up(tile.rows, 16) * kSmemRowBytes;
    const int stage_k_tiles = plain_stage_k_tiles(cut, token_pitch);
    // A work needs a base GEMM, so the backward of a bare update multiplies one k-tile of zeros.
    const int k_tiles = Shape::kTransposed && gemm.weights.matrices[0] == nullptr ? 1 : ceil_div(gemm.k, kTileK);
    const KRange base = quantized ? KRange{gemm.k_tiles(), quantized_stage_k_tiles(gemm, cut, token_pitch)}
                                  : KRange{(k_tiles + stage_k_tiles - 1) & -stage_k_tiles, stage_k_tiles};
    const KRange expand{ceil_div(rank_chunks, kRankChunksPerKTile), stage_k_tiles};
    RankChunkSource source{};
    for (int part = first_part; part < end_part; ++part) {
      Work& work = next_work();
      if (lane_index() == 0) {
        describe(work, WorkKind::kGemm, set, phase, tile_index, tile);
        work.base = base;
        work.expand = expand;
        work.token_pitch = token_pitch;
        work.quantized = quantized;
        work.guards_nan = has_unchecked_ && tile.rows > 1;
        work.warpgroups = cut.warpgroups;
        work.first_warpgroup = part * cut.warpgroups;
        work.same_tile = part > first_part;
        work.claim_k_tile = part + 1 == end_part ? claim_k_tile(work) : -1;
      }
      announce();

      for (int first = 0; first < rank_chunks; first += kWarpSize, rank_chunk_at_.advance()) {
        if (part == first_part || rank_chunks > kWarpSize) {
          source =
              first + lane_index() < rank_chunks ? locate<false>(gemm, tile, first + lane_index()) : RankChunkSource{};
        }
        queues_.rank_chunk_ring.wait_until_empty(rank_chunk_at_);
        queues_.rank_chunks[rank_chunk_at_.index][lane_index()] = source;
        queues_.rank_chunk_ring.full[rank_chunk_at_.index].arrive_as_warp();
      }
    }
  }

  __device__ void describe(Work& work, WorkKind kind, int set, int phase, int tile_index, const Tile& tile) const {
    work.kind = kind;
    work.set = set;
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

  /// How many k-tiles of `k_tile_bytes`, weights and tokens together, fit in a stage.
  __device__ int k_tiles_that_fit(int k_tile_bytes) const {
    const bool fits = (lane_index() + 1) * k_tile_bytes <= params_.stages.bytes && lane_index() < kMaxStageKTiles;
    return __popc(__ballot_sync(kAllLanes, fits));
  }
  // A power of two, so that no stage of an expand straddles two lists of rank chunks.
  __device__ int plain_stage_k_tiles(const WorkCut& cut, int token_pitch) const {
    if (Shape::kMTiles == 2) return 1;  // which Hopper's mainloops for two m-tiles take for granted
    return 1 << (31 - __clz(k_tiles_that_fit(cut.warpgroups * Shape::kWarpgroupTileBytes + token_pitch)));
  }
  __device__ int quantized_stage_k_tiles(const GemmParams& gemm, const WorkCut& cut, int token_pitch) const {
    if (Shape::kFp8Tokens && Shape::kMTiles == 2) return 1;
    const int warpgroup_bytes = Shape::kFp8Tokens ? Shape::kWarpgroupTileBytes : Shape::kMTiles * gemm.packed.bytes;
    return k_tiles_that_fit(cut.warpgroups * warpgroup_bytes + token_pitch) & -Shape::kKTilesAtOnce;
  }

  __device__ int claim_k_tile(const Work& work) const {
    const auto stages_of = [](KRange range) { return ceil_div(range.k_tiles, range.stage_k_tiles); };
    const int base_stages = stages_of(work.base);
    return min(max(base_stages + stages_of(work.expand) - params_.claim_lead_stages, 0), base_stages - 1) *
           work.base.stage_k_tiles;
  }

  template <bool ForShrink>
  __device__ RankChunkSource locate(const GemmParams& gemm, const Tile& tile, int index) const {
    const RankChunk rank_chunk = gemm.rank_chunks[std::int64_t{tile.first_row} * gemm.rank_chunks_per_row + index];
    return source_of<ForShrink != Shape::kTransposed>(params_, gemm, tile.expert, rank_chunk,
                                                      gemm.factors[rank_chunk.matrices == 2][rank_chunk.slot]);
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

  const ExpertsParams& params_;
  Queues& queues_;
  Cursor<Queues::kWorks> work_at_;
  Cursor<Queues::kRankChunkLists> rank_chunk_at_;
  PlanBlock block_;
  Spread spread_;
  bool has_unchecked_;
  int first_shrink_id_[kPhases];
  int first_gemm_id_[kPhases];
  int phase_end_[kPhases];
};

/// The publisher warp tells other blocks of finished work. Consumers store their results and arrive at `stored`. This
/// warp waits there and then increments the tile's counter with release, which covers the consumers' stores too. A
/// token producer that reads the count with acquire therefore sees the results. The release takes a microsecond, which
/// no other warp can spare.
///
/// Consumers read a `Work` until they arrive at `stored`, so this warp also frees its entry on their behalf.
__device__ inline void publish_results(const ExpertsParams& params, Queues& queues) {
  queues.for_each_work([&](const Work& work, Cursor<Queues::kWorks> at) {
    queues.stored[at.index].wait(at.parity);
    Progress& progress = params.plan.progress[work.tile];
    int* counter = work.kind == WorkKind::kShrink ? &progress.shrunk[work.phase]
                   : work.phase == kUpPhase       ? &progress.activated
                                                  : nullptr;
    queues.work_ring.empty[at.index].arrive_as_warp();
    if (counter != nullptr && lane_index() == 0) arch::increment_release(counter);
  });
}

}  // namespace moiety::cuda
