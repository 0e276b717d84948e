// One call as the kernels see it. A "row" is a (token, expert) pair, numbered in sorted order within its bank.
#pragma once

#include <cstdint>

#include "backends/cuda/params/packed_tiles.hpp"
#include "core/adapter_table.hpp"
#include "moiety/config.hpp"

namespace moiety::cuda {

enum ExpertSetIndex { kRouted, kShared, kExpertSets };
enum Phase { kUpPhase, kDownPhase, kPhases };
/// Whether the tokens are spread over the experts, or crowd on a few. The host does not see the routes, so it sizes the
/// tickets for both, and the scheduler picks by the plan's count of tiles.
enum Spread { kEven, kCrowded, kSpreads };

/// values[phase], for an array in registers, which have no run-time index.
template <class Value>
MOIETY_HOST_DEVICE Value of_phase(const Value (&values)[kPhases], int phase) {
  return phase == kUpPhase ? values[kUpPhase] : values[kDownPhase];
}

inline constexpr int kTileK = 64;             // of K, in an operand tile. A step of the pipeline has one slice or a few
inline constexpr int kFp8TileK = 2 * kTileK;  // where both operands are FP8
inline constexpr int kChunkRanks = 16;
inline constexpr int kRankChunksPerKTile = kTileK / kChunkRanks;
inline constexpr int kSmemRowBytes = kTileK * 2;
inline constexpr int kChunkTileBytes = kChunkRanks * kSmemRowBytes;  // of A
inline constexpr int kMaxRankChunksPerShrink = 8;
inline constexpr int kMaxTileRows = 144;
inline constexpr int kMaxScatteredRows = 32;  // of a tile shape; see Scatter
inline constexpr int kMaxStageKTiles = 8;     // more would delay the first multiply
inline constexpr int kMaxStages = 12;
inline constexpr int kMaxPlanBlocks = 32;  // a scheduler has a lane for each

/// Sixteen ranks of one adapter, for rows [low, high) of a tile. Adapters of any rank are made of these.
struct alignas(8) RankChunk {
  std::int16_t slot;
  std::uint8_t matrices;  // bit i: it adds to the product's matrix i
  std::uint8_t index;     // which sixteen ranks
  std::int16_t low;
  std::int16_t high;
};

/// Consecutive rows of one expert.
struct alignas(16) Tile {
  int expert;
  int first_row;
  int rows;
  int first_sibling;  // the tiles of one expert are neighbours
  int siblings;
  int rank_chunks[kPhases];
  std::int16_t shrink_size_log2[kPhases];

  MOIETY_HOST_DEVICE int rank_chunks_per_shrink(int phase) const { return 1 << of_phase(shrink_size_log2, phase); }
  MOIETY_HOST_DEVICE int shrinks(int phase) const {
    return (of_phase(rank_chunks, phase) + rank_chunks_per_shrink(phase) - 1) >> of_phase(shrink_size_log2, phase);
  }
};

/// The strips of a tile that one ticket shrinks.
struct alignas(8) Shrink {
  int tile;
  int first_rank_chunk;
};

/// Counts a tile's finished tickets.
struct alignas(16) Progress {
  int shrunk[kPhases];
  int activated;
};

/// What one block of the plan found for its run of experts. Blocks write to separate parts of the lists.
struct alignas(16) PlanBlock {
  int set;
  int first_tile;
  int tiles;
  int first_shrink;
  int shrinks[kPhases];
};

struct Plan {
  int blocks;
  int* next_work_id;  // [kPhases]: a counter for each launch of the experts kernel
  PlanBlock* summaries;
  Tile* tiles;
  Progress* progress;
  Shrink* shrinks[kPhases];
};

enum class Output {
  kRows,  // in the weights' dtype, in sorted order
  kRaw,   // f32 and unactivated, in the batch's order, for a hook
};

/// What a quantised product multiplies in place of its input. Its adapters still read the input.
struct TransformedInput {
  std::uint8_t* rows;   // null where it reads the input
  std::uint32_t pitch;  // bytes
  int k;                // in units of two bytes
  const int* of_row;    // null where it is in sorted order
  float* scale_of_row;  // for FP8
  DType source;
};

/// Where an up product also writes its results, in the act-order of the down product. For wider tiles that is slower
/// than a kernel which reorders whole rows.
struct Scatter {
  const std::uint16_t* positions;  // [E, features rounded up to 8]; null if it does not
  std::uint8_t* rows;
  std::uint32_t pitch;  // bytes
};

/// Weights that are not repacked. Pitches are in bytes.
struct WeightRows {
  const char* matrices[2];
  std::int64_t expert_pitch;
  int row_pitch;
};

/// The scales of FP8 weights that are multiplied as they are.
struct Fp8ScaleTable {
  const float* values;  // [E, blocks, columns]
  int features_per_row;
  int rows;
  int columns;  // one for each slice, or one for all
};

/// How a tile's weight rows are cut into tickets.
struct WorkCut {
  int warpgroups;  // of warps, that take part in a multiply; fewer make more and shorter tickets
  int parts;       // their weight rows make one
  int parts_per_work_id;
  int work_ids;
};

/// The gate and up product of a bank, or its down product.
struct GemmParams {
  int k;         // K; 0 if the bank has no such product
  int features;  // of each matrix
  WorkCut cuts[kSpreads];
  bool paired;  // two matrices, with eight rows of each in turn, so that a thread holds a gate and its up
  bool gate_is_second;
  bool follows_up;  // its input is ready when the tile's `Progress::activated` says so

  WeightRows weights;
  Fp8ScaleTable scales[2];  // if those are FP8
  PackedTiles packed;       // in their place, weights that are decoded
  TransformedInput transformed;

  const void* input;
  std::uint32_t input_pitch;  // bytes
  const int* input_of_row;    // null where the input is in sorted order
  const float* scale_of_row;  // optional

  Strided bias[2];
  const Factors* factors[2];
  RankChunk* rank_chunks;  // a tile's begin at first_row * rank_chunks_per_row
  int rank_chunks_per_row;
  void* shrunk;  // [rank_chunks_per_row, bank rows, kChunkRanks]: the tokens times A

  Scatter scatter;
  Output form;
  void* output;
  std::int64_t output_pitch;  // elements

  MOIETY_HOST_DEVICE bool is_packed() const { return packed.codes != Codes::kNone; }
  MOIETY_HOST_DEVICE bool is_fp8() const { return scales[0].values != nullptr; }
  /// Of K, in its base product.
  MOIETY_HOST_DEVICE int k_tiles() const {
    return is_packed() ? packed.walked_k_tiles() : is_fp8() ? ceil_div(k, kFp8TileK) : ceil_div(k, kTileK);
  }
};

struct ExpertSet {
  ExpertLookup lookup;  // without ids, every token goes to expert 0
  int experts;          // 0 if the layer has no such bank
  int top_k;
  int rows;  // at most
  int experts_per_block;
  int first_tile;
  int first_shrink;
  int* token_of_row;
  int* pair_of_row;
  int* row_of_pair;  // kNone for a skipped pair, and kInvalid for one with a bad id, which the combine turns to NaN
  float* weight_of_row;
  GemmParams gemms[kPhases];
};

/// How shared memory is cut into stages.
struct StageSizes {
  int count;
  int bytes;
};

struct ExpertsParams {
  int tokens;
  int tile_rows;
  int max_crowded_tiles;  // of the routed bank
  StageSizes stages;
  int claim_lead_stages;       // how long before its end a ticket asks for the next
  int rank_chunks_per_shrink;  // at most; a power of two
  int rows_per_shrink;         // the batch's rows, shared among enough shrinks to keep the SMs busy
  int shrinks_per_row;
  int shrink_lead[kPhases];  // by how many plan blocks the shrinks run ahead of the multiplies
  bool follows_transform;    // the kernel before this launch writes only operands, so all else can start beside it
  Phase first_phase;         // the phases of this launch
  Phase last_phase;
  Activation activation;
  Strided routing_weights;
  SlotLookup slots;
  FaultFlags* faults;
  Plan plan;
  ExpertSet sets[kExpertSets];
};

}  // namespace moiety::cuda
