// One call as the plan and the experts' kernels see it. docs/architecture.md has a glossary.
//
// A "row" is a (token, expert) pair, numbered in sorted order within its expert set. Each set has two GEMMs, up (gate
// and up together) and down. The weights are a GEMM's M side, the tokens its N side, and the inputs its K.
#pragma once

#include <cstdint>

#include "backends/cuda/params/packed_tiles.hpp"
#include "core/adapter_table.hpp"
#include "moiety/config.hpp"

namespace moiety::cuda {

/// The routed experts are one set, and the shared expert is a set of its own.
enum ExpertSetIndex { kRouted, kShared, kExpertSets };
enum Phase { kUpPhase, kDownPhase, kPhases };
/// Whether the tokens are spread over the experts, or crowd on a few. The host does not see the routing, so it cuts the
/// work for both cases, and the scheduler picks one by the plan's count of tiles.
enum Spread { kEven, kCrowded, kSpreads };

/// values[phase], for an array in registers, which cannot be indexed at run time.
template <class Value>
MOIETY_HOST_DEVICE Value of_phase(const Value (&values)[kPhases], int phase) {
  return phase == kUpPhase ? values[kUpPhase] : values[kDownPhase];
}

/// A mainloop walks K in k-tiles of this many inputs. A stage of the pipeline holds one k-tile or a few.
inline constexpr int kTileK = 64;
inline constexpr int kFp8TileK = 2 * kTileK;  // where both operands are FP8
inline constexpr int kChunkRanks = 16;
inline constexpr int kRankChunksPerKTile = kTileK / kChunkRanks;
/// One row of a k-tile in shared memory, whether of 16-bit values or of FP8.
inline constexpr int kSmemRowBytes = kTileK * 2;
inline constexpr int kChunkTileBytes = kChunkRanks * kSmemRowBytes;  // one k-tile of one rank chunk of A
inline constexpr int kMaxRankChunksPerShrink = 8;
inline constexpr int kMaxTileRows = 144;
inline constexpr int kMaxScatteredRows = 32;  // the widest tile shape that supports `Scatter`
inline constexpr int kMaxStageKTiles = 8;     // a longer stage would delay the first MMA
inline constexpr int kMaxStages = 12;
/// The token producers number the runs of 16 bytes of a GEMM's input in 32 bits.
inline constexpr std::int64_t kMostGatheredBytes = std::int64_t{16} << 32;
inline constexpr int kMaxPlanBlocks = 32;  // the scheduler warp has a lane for each

/// Sixteen LoRA ranks of one adapter, for rows [low, high) of a tile. An adapter of any rank is a list of these.
struct alignas(8) RankChunk {
  std::int16_t slot;
  std::uint8_t matrices;  // bit i is set if it adds to the GEMM's matrix i
  std::uint8_t index;     // it covers the ranks from 16 * index on
  std::int16_t low;
  std::int16_t high;
};

/// Consecutive rows of one expert: the N side of one GEMM tile.
struct alignas(16) Tile {
  int expert;
  int first_row;
  int rows;
  int first_sibling;  // the tiles of one expert are consecutive
  int siblings;
  int rank_chunks[kPhases];
  std::int16_t shrink_size_log2[kPhases];

  MOIETY_HOST_DEVICE int rank_chunks_per_shrink(int phase) const { return 1 << of_phase(shrink_size_log2, phase); }
  MOIETY_HOST_DEVICE int shrinks(int phase) const {
    return (of_phase(rank_chunks, phase) + rank_chunks_per_shrink(phase) - 1) >> of_phase(shrink_size_log2, phase);
  }
};

/// One shrink (the tokens times A): up to `Tile::rank_chunks_per_shrink` of a tile's rank chunks.
struct alignas(8) Shrink {
  int tile;
  int first_rank_chunk;
};

/// A tile's counters of finished work, by which blocks wait for each other. The plan zeroes them.
struct alignas(16) Progress {
  int shrunk[kPhases];
  int activated;
};

/// What one block of the plan kernel found for its range of experts. Each block writes its own part of the lists.
struct alignas(16) PlanBlock {
  int set;
  int first_tile;
  int tiles;
  int first_shrink;
  int shrinks[kPhases];
};

struct Plan {
  int blocks;
  int* next_work_id;  // [kPhases]: a counter for each launch of the grouped kernel, by its first phase
  PlanBlock* summaries;
  Tile* tiles;
  Progress* progress;
  Shrink* shrinks[kPhases];
};

enum class Output {
  kRows,  // in the weights' dtype, in sorted order
  kRaw,   // f32 and unactivated, in the batch's order, for a hook
};

/// What a quantised GEMM multiplies in place of its input: the same rows in act-order, or rounded to FP8. The GEMM's
/// adapters still read the input itself.
struct TransformedInput {
  std::uint8_t* rows;   // null if the GEMM reads its input
  std::uint32_t pitch;  // bytes
  int k;                // in units of two bytes
  const int* of_row;    // null if the rows are in sorted order
  float* scale_of_row;  // for FP8
  DType source;
};

/// Where the up GEMM's epilogue also writes its results, in the act-order of the down GEMM. That saves a launch for
/// narrow tiles. For wide ones it is slower than a kernel that reorders whole rows.
struct Scatter {
  const std::uint16_t* positions;  // [E, features rounded up to 8]; null for no scatter
  std::uint8_t* rows;
  std::uint32_t pitch;  // bytes
};

/// Weights that are not repacked. Pitches are in bytes.
struct WeightRows {
  const char* matrices[2];
  std::int64_t expert_pitch;
  int row_pitch;
};

/// Where the up GEMM also writes its results before the activation, for a backward pass.
struct Preactivations {
  std::uint16_t* rows;  // [pairs, gate and up, pitch], in the batch's order; null to keep nothing
  int pitch;            // elements
};

/// A backward pass multiplies by the transposed weights, so their rows lie along K: gate's, and then up's.
struct TransposedRows {
  int rows;          // of each matrix
  int second_k;      // where up's rows begin along K, in whole k-tiles; past the end for a single matrix
  int first_expert;  // the first that `GemmParams::weights` hold
};

/// What the epilogue of down's transposed GEMM does with g, the gradient of the activations h. With w the row's
/// `scale_of_row`, it writes w h as the GEMM's output, for the gradient of down's A.
struct ActivationGradient {
  static constexpr int kShareFeatures = 64;

  Preactivations kept;  // null where no activation comes before the GEMM, whose output is then g
  bool gated;
  int padded_width;        // in whole k-tiles
  std::uint16_t* gate_up;  // [rows, gate and up, padded_width]: the gradients of the pre-activations
  float* shares;           // of each row's product of g and h, which is its routing weight's gradient

  MOIETY_HOST_DEVICE const std::uint16_t* kept_row(int pair) const {
    return kept.rows + std::int64_t{pair} * (gated ? 2 * kept.pitch : kept.pitch);
  }
  MOIETY_HOST_DEVICE int shares_per_row() const { return padded_width / kShareFeatures; }
  MOIETY_HOST_DEVICE float* shares_of(int row) const { return shares + std::int64_t{row} * shares_per_row(); }
};

/// The scales of FP8 weights that are multiplied in FP8. Each row of the table serves `features_per_row` weight rows.
struct Fp8ScaleTable {
  const float* values;  // [E, rows, columns]
  int features_per_row;
  int rows;
  int columns;  // one for each k-tile, or one for all
};

/// How the weight rows that a tile needs are cut into work ids. A "part" is what a block multiplies at one time: the
/// weight rows of `warpgroups` consumer warpgroups. Fewer warpgroups make more and shorter parts.
struct WorkCut {
  int warpgroups;
  int parts;  // in a tile
  int parts_per_work_id;
  int work_ids;  // in a tile
};

/// One GEMM of an expert set: gate and up together, or down.
struct GemmParams {
  int k;         // 0 if the set has no such GEMM
  int features;  // output features of each matrix
  WorkCut cuts[kSpreads];
  bool paired;  // gate and up, interleaved in eights of rows, so that a thread holds a gate and its up
  bool gate_is_second;
  bool follows_up;  // the up GEMM writes its input, which is ready when `Progress::activated` says so

  WeightRows weights;
  Fp8ScaleTable scales[2];  // if `weights` are FP8
  PackedTiles packed;       // quantised weights, in place of `weights`
  TransformedInput transformed;

  const void* input;
  std::uint32_t input_pitch;  // bytes
  const int* input_of_row;    // null where the input is in sorted order
  const float* scale_of_row;  // optional: each row's routing weight, with weight_on_input

  Strided bias[2];
  const Factors* factors[2];
  RankChunk* rank_chunks;  // a tile's list begins at first_row * rank_chunks_per_row
  int rank_chunks_per_row;
  void* shrunk;  // [rank_chunks_per_row, the set's rows, kChunkRanks]: the tokens times A

  Scatter scatter;
  Output form;
  void* output;
  std::int64_t output_pitch;  // elements

  MOIETY_HOST_DEVICE bool is_packed() const { return packed.codes != Codes::kNone; }
  MOIETY_HOST_DEVICE bool is_fp8() const { return scales[0].values != nullptr; }
  /// Of the base GEMM, without any adapter.
  MOIETY_HOST_DEVICE int k_tiles() const {
    return is_packed() ? packed.walked_k_tiles() : is_fp8() ? ceil_div(k, kFp8TileK) : ceil_div(k, kTileK);
  }
};

struct ExpertSet {
  ExpertLookup lookup;  // without ids, every token goes to expert 0
  int experts;          // 0 if the layer has no such set
  int top_k;
  int rows;  // an upper bound, since pairs may be skipped
  int experts_per_block;
  int first_tile;
  int first_shrink;
  int* token_of_row;
  int* pair_of_row;
  int* row_of_pair;  // kNone for a skipped pair, and kInvalid for one with a bad id, which the combine turns to NaN
  float* weight_of_row;
  GemmParams gemms[kPhases];
};

/// The pipeline's buffers in shared memory.
struct StageSizes {
  int count;
  int bytes;
};

struct ExpertsParams {
  int tokens;
  int tile_rows;
  int max_crowded_tiles;  // with at most this many routed tiles, the batch counts as kCrowded
  StageSizes stages;
  int claim_lead_stages;       // a block claims its next work id this many stages before the present one ends
  int rank_chunks_per_shrink;  // at most; a power of two
  int rows_per_shrink;         // the batch's rows, divided among enough shrinks to keep the SMs busy
  int shrinks_per_row;
  int shrink_lead[kPhases];  // by how many plan blocks the shrinks run ahead of the GEMMs
  bool follows_transform;    // the previous kernel only transforms inputs; see ThreadBlock's constructor
  Phase first_phase;         // the phases of this launch
  Phase last_phase;
  Activation activation;
  Strided routing_weights;
  SlotLookup slots;
  FaultFlags* faults;
  Plan plan;
  ExpertSet sets[kExpertSets];
  Preactivations kept[kExpertSets];

  // Only for the transposed tile shapes, whose launches have one GEMM each.
  TransposedRows transposed;
  ActivationGradient activation_gradient;
};

}  // namespace moiety::cuda
