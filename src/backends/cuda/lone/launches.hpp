// A batch of one token, whose time is mostly latency. It needs no plan and no counters: a phase is a kernel that makes
// every base product and shrink in f32, and one that expands and finishes them. Each fetches its weights while the one
// before it runs. The sums take the experts kernel's order, so they have its bits.
#pragma once

#include "backends/cuda/combine/combine.hpp"
#include "backends/cuda/job.hpp"
#include "backends/cuda/tile_shapes.hpp"

namespace moiety::cuda {

inline constexpr int kLoneMostPairs = 32;      // the last kernel has a warp for each
inline constexpr int kLonePartRows = 64;       // of weights, in the order of a tile's
inline constexpr int kLoneStrips = 4;          // that a block shrinks at once
inline constexpr int kLoneMostBlocks = 3;      // on an SM
inline constexpr int kLoneHeaderBytes = 1024;  // of shared memory, before the stages

MOIETY_HOST_DEVICE inline int lone_parts(const Product& product) {
  return ceil_div(product.features * (product.paired ? 2 : 1), kLonePartRows);
}

/// Pairs are numbered by choice, and the shared expert's is last.
struct LonePair {
  int bank;
  int choice;

  MOIETY_HOST_DEVICE LonePair(const Job& job, int index)
      : bank(index < job.banks[kRouted].top_k ? kRouted : kShared), choice(bank == kRouted ? index : 0) {}
};

inline int lone_pairs(const Job& job) { return job.banks[kRouted].rows + job.banks[kShared].rows; }

inline constexpr int kLoneSumsAlignment = 128;

/// The base products' results: [pairs, pitch].
struct LoneSums {
  float* values;
  int pitch;
};

/// How a bank's product is cut among blocks.
struct LoneCut {
  int blocks;  // for each pair
  int parts_per_block;
  int step_slices;
};

/// One launch of the products kernel. Its first blocks shrink; then come the shared expert's, and the routed ones'.
struct LoneProducts {
  Phase phase;
  int pairs;
  int shrinking_blocks;  // for each pair
  LoneCut cuts[kBanks];
  StageSizes stages;
  int input_bytes;  // the input follows the stages, and a quantised product's operand follows it
  int shared_bytes;
  LoneSums sums;

  int blocks(const Job& job) const {
    return pairs * shrinking_blocks + job.banks[kRouted].rows * cuts[kRouted].blocks +
           job.banks[kShared].rows * cuts[kShared].blocks;
  }
};

/// Each once for a device.
void prepare_lone_products(int shared_bytes);
void prepare_lone_finish();

/// `maps` have boxes of kLonePartRows rows.
void launch_lone_products(const Job& job, const LoneProducts& products, const WeightMaps& maps, DType dtype,
                          Stream stream);
/// Expands gate and up, and writes the activations.
void launch_lone_activate(const Job& job, const LoneSums& sums, DType dtype, Stream stream);
/// Expands down, and sums the pairs.
void launch_lone_combine(const Job& job, const LoneSums& sums, const Combine& combine, Stream stream);

}  // namespace moiety::cuda
