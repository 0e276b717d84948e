// A batch of one token, whose time is mostly latency. It needs no plan and no counters: a phase is a kernel that makes
// every base product and shrink in f32, and one that expands and finishes them. Each fetches its weights while the one
// before it runs. The sums take the experts kernel's order, so they have its bits.
//
// These kernels do not prefetch the Job: while weights stream that takes 6 µs, and they read little of it.
#pragma once

#include "backends/cuda/combine/combine.hpp"
#include "backends/cuda/params/experts_params.hpp"
#include "backends/cuda/params/weight_maps.hpp"

namespace moiety::cuda {

inline constexpr int kLoneMostPairs = 32;      // the last kernel has a warp for each
inline constexpr int kLonePartRows = 64;       // of weights, in the order of a tile's
inline constexpr int kLoneStrips = 4;          // that a team shrinks at once
inline constexpr int kLoneMostTeams = 3;       // in a block
inline constexpr int kLoneHeaderBytes = 1024;  // of a team's shared memory, before its stages

MOIETY_HOST_DEVICE inline int lone_parts(const Product& product) {
  return ceil_div(product.features * (product.paired ? 2 : 1), kLonePartRows);
}

/// Pairs are numbered by choice, and the shared expert's is last.
struct LonePair {
  int index;
  int bank;
  int choice;

  MOIETY_HOST_DEVICE LonePair(const Job& job, int number)
      : index(number),
        bank(index < job.banks[kRouted].top_k ? kRouted : kShared),
        choice(bank == kRouted ? index : 0) {}
};

inline int lone_pairs(const Job& job) { return job.banks[kRouted].rows + job.banks[kShared].rows; }

template <class Value>
struct PairRows {
  Value* values;
  int pitch;

  MOIETY_HOST_DEVICE Value* of(int pair) const { return values + pair * pitch; }
};

/// What the kernels hand each other; see mail.cuh.
struct LoneMail {
  PairRows<float> sums[kPhases];            // of the base products, in whole parts
  PairRows<std::uint16_t> shrunk[kPhases];  // the adapter's strips, as StripCounts numbers them
  PairRows<std::uint16_t> activations;      // with zeros up to a multiple of eight
  int later_chunks;                         // of 16 bytes, from `activations` to the end of the down phase's
};

/// How a bank's product is cut among teams.
struct LoneCut {
  int teams;  // for each pair
  int parts_per_team;
  int step_slices;
};

/// One launch of the products kernel. It has a block on each SM, with a few teams that work apart: four warps that
/// multiply, and one that loads. The first teams shrink; then come the shared expert's, and the routed ones'.
struct LoneProducts {
  Phase phase;
  int pairs;
  int shrinking_teams;  // for each pair
  LoneCut cuts[kBanks];
  StageSizes stages;
  int input_bytes;  // the input follows the stages, and a quantised product's operand follows it
  int team_bytes;   // of shared memory
  int blocks;
  int teams_per_block;
  LoneMail mail;

  MOIETY_HOST_DEVICE int teams(const Job& job) const {
    return pairs * shrinking_teams + job.banks[kRouted].rows * cuts[kRouted].teams +
           job.banks[kShared].rows * cuts[kShared].teams;
  }
};

/// Each once for a device.
void prepare_lone_products(int shared_bytes);
void prepare_lone_finish();

/// `maps` have boxes of kLonePartRows rows.
void launch_lone_products(const Job& job, const LoneProducts& products, const WeightMaps& maps, DType dtype,
                          Stream stream);
/// Expands gate and up, and writes the activations.
void launch_lone_activate(const Job& job, const LoneMail& mail, DType dtype, Stream stream);
/// Expands down, and sums the pairs.
void launch_lone_combine(const Job& job, const LoneMail& mail, const Combine& combine, Stream stream);

}  // namespace moiety::cuda
