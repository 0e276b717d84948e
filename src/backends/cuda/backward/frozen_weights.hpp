// The base weights as a backward pass reads them. Its GEMMs take only plain 16-bit matrices, so any others are
// dequantised into the workspace first, a few experts at a time.
#pragma once

#include <array>

#include "backends/cuda/weights/device_weights.hpp"
#include "core/weight_reader.hpp"

namespace moiety::cuda {

/// One GEMM's: gate and up, or a single matrix. At most one of the three forms is given.
struct FrozenMatrices {
  int count = 0;
  int out = 0;
  int in = 0;
  WeightRows in_place{};  // gate first
  PackedTiles packed{};
  WeightReader readers[2];

  bool needs_copy() const { return packed.codes != Codes::kNone || readers[0].weight; }
  /// Of the copy, in elements.
  std::int64_t row_pitch() const { return round_up(in, 8); }
  std::int64_t expert_pitch() const { return row_pitch() * count * out; }
};

using FrozenWeights = std::array<std::array<FrozenMatrices, kPhases>, kExpertSets>;

/// Good for one call, since packed weights can move.
FrozenWeights frozen_weights(const Problem& problem, const DeviceWeights& weights);

}  // namespace moiety::cuda
