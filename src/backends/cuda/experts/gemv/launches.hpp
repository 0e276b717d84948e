// The GEMV path: decode of a single token on Hopper, whose time is mostly latency. It needs no plan, and takes four
// launches:
//
//   gemv (up)  ->  activate  ->  gemv (down)  ->  combine
//
// A gemv kernel computes a phase's base GEMVs and shrinks. The kernel after it adds the expand and finishes the phase.
// Each fetches its weights or factors while the one before it runs, and takes its inputs through handoff.cuh. There is
// no split-K: the sums take the grouped kernel's order, so they have its bits.
//
// These kernels do not prefetch their ExpertsParams: while weights stream that takes 6 µs, and they read little of it.
#pragma once

#include "backends/cuda/combine/combine.hpp"
#include "backends/cuda/params/experts_params.hpp"
#include "backends/cuda/params/weight_maps.hpp"

namespace moiety::cuda {

inline constexpr int kGemvMaxPairs = 32;       // the last kernel has a warp for each
inline constexpr int kGemvPartRows = 64;       // weight rows that a team multiplies at a time: one m-tile
inline constexpr int kGemvRankChunks = 4;      // that a team shrinks at once
inline constexpr int kGemvMaxTeams = 3;        // in a block
inline constexpr int kGemvHeaderBytes = 1024;  // of a team's shared memory, before its stages

MOIETY_HOST_DEVICE inline int gemv_parts(const GemmParams& gemm) {
  return ceil_div(gemm.features * (gemm.paired ? 2 : 1), kGemvPartRows);
}

/// Pairs are numbered by choice, and the shared expert's is last.
struct GemvPair {
  int index;
  int set;
  int choice;

  MOIETY_HOST_DEVICE GemvPair(const ExpertsParams& params, int number)
      : index(number),
        set(index < params.sets[kRouted].top_k ? kRouted : kShared),
        choice(set == kRouted ? index : 0) {}
};

inline int gemv_pairs(const ExpertsParams& params) { return params.sets[kRouted].rows + params.sets[kShared].rows; }

template <class Value>
struct PairRows {
  Value* values;
  int pitch;

  MOIETY_HOST_DEVICE Value* of(int pair) const { return values + pair * pitch; }
};

/// The buffers through which the kernels hand each other their results; see handoff.cuh.
struct GemvHandoff {
  PairRows<float> sums[kPhases];            // of the base GEMVs, in whole parts
  PairRows<std::uint16_t> shrunk[kPhases];  // the adapter's rank chunks, as RankChunkCounts numbers them
  PairRows<std::uint16_t> activations;      // with zeros up to a multiple of eight
  int later_chunks;                         // of 16 bytes, from `activations` to the end of the down phase's buffers
};

/// How one GEMV's weight rows are cut among teams.
struct GemvCut {
  int teams;  // for each pair
  int parts_per_team;
  int stage_k_tiles;
};

/// One launch of the gemv kernel. It has a block on each SM, with a few teams that work independently. A team is one
/// consumer warpgroup and one producer warp, with their own pipeline. The first teams shrink; then come the shared
/// expert's, and then the routed experts'.
struct GemvLaunch {
  Phase phase;
  int pairs;
  int shrinking_teams;  // for each pair
  GemvCut cuts[kExpertSets];
  StageSizes stages;
  int input_bytes;  // the input follows the stages, and any transformed input follows it
  int team_bytes;   // of shared memory
  int blocks;
  int teams_per_block;
  GemvHandoff handoff;

  MOIETY_HOST_DEVICE int teams(const ExpertsParams& params) const {
    return pairs * shrinking_teams + params.sets[kRouted].rows * cuts[kRouted].teams +
           params.sets[kShared].rows * cuts[kShared].teams;
  }
};

/// Each once for a device.
void prepare_gemv(int shared_bytes);
void prepare_gemv_finish();

/// `maps` must have boxes of kGemvPartRows rows.
void launch_gemv(const ExpertsParams& params, const GemvLaunch& gemv, const WeightMaps& maps, DType dtype,
                 Stream stream);
/// Expands gate and up, and writes the activations.
void launch_gemv_activate(const ExpertsParams& params, const GemvHandoff& handoff, DType dtype, Stream stream);
/// Expands down, and sums the pairs.
void launch_gemv_combine(const ExpertsParams& params, const GemvHandoff& handoff, const Combine& combine,
                         Stream stream);

}  // namespace moiety::cuda
