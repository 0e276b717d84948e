// The gradients of the factors. Each is a sum, over the rows of one expert and one adapter, of a wide row times a
// shrunk one:
//
//   gradient of A = sum of (scale * B^T times the projection's output gradient) x (its input)
//   gradient of B = sum of (the projection's output gradient) x (scale * A times its input)
#pragma once

#include "backends/cuda/backward/routing_weights.hpp"

namespace moiety::cuda {

/// One rank chunk of one factor's gradient.
struct GradientChunk {
  void* to;  // its first rank; null if the job has no such chunk
  std::int64_t expert_stride;
  std::int64_t rank_stride;
  std::int64_t feature_stride;
  DType dtype;
  std::uint8_t matrix;  // 1 for an up that has a gate
  std::uint8_t index;   // it covers the ranks from 16 * index on
  std::uint8_t ranks;
};

/// The wide rows of one factor, and the shrunk rows that they are multiplied by.
struct FactorRows {
  Rows wide;
  const int* wide_of_row;  // null where they are in sorted order
  int features;
  int planes_per_matrix;
  const std::uint16_t* shrunk;
  const Factors* factors[2];  // of the GEMM's matrices
};

/// Up to two chunks of one adapter, which share the reading of the wide rows.
struct FactorJob {
  GradientChunk chunks[2];
  std::int16_t rows;  // its index in `FactorLaunch::rows`
  std::int16_t slot;
  bool adds_chunks;  // they are gate's and up's terms of one A
  /// 0 if each expert has a gradient of its own. Otherwise all rows add up to one, and this many blocks each sum some
  /// of them into `partials`, which a second kernel adds in order.
  int pieces;
  float* partials;  // [pieces, 2, 16, features rounded up to 64]
  int end_block;    // of this job's blocks and all before it. Jobs with the same one share their blocks
};

/// The jobs of one launch, which serves one expert set.
struct FactorLaunch {
  static constexpr int kMostJobs = 24;
  static constexpr int kFactors = 5;  // A and B of down, gate's B, up's B, and the A of both
  static constexpr int kWarps = 4;    // in a block
  static constexpr int kWarpFeatures = 64;

  DType dtype;
  int experts;
  int set_rows;
  int bins;
  const int* first_rows;  // see RowOrder
  SlotLookup slots;
  bool accumulates;
  int count;
  FactorRows rows[kFactors];
  FactorJob jobs[kMostJobs];
};

/// A block takes this many of a job's features, for one expert or piece.
inline constexpr int kFactorBlockFeatures = FactorLaunch::kWarps * FactorLaunch::kWarpFeatures;

/// Once for each device, which must be current.
void prepare_factor_gradients(DType dtype);

void launch_factor_gradients(const FactorLaunch& launch, Stream stream);

}  // namespace moiety::cuda
