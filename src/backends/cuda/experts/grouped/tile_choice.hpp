#pragma once

#include <cstdint>
#include <optional>

#include "backends/cuda/experts/grouped/tile_shapes.hpp"
#include "moiety/backend.hpp"

namespace moiety::cuda {

bool can_run(const TileShape& shape, const Problem& problem, const Gpu& gpu);

/// What the host expects of a batch.
struct Load {
  std::int64_t pairs;      // that reach the routed experts
  std::int64_t most_rows;  // of any one expert
};

Load expected_load(const Problem& problem, const Batch& batch);

/// The entry of kTileShapes for a `Load` whose `most_rows` are `tokens`. Results do not depend on it.
int choose_tile_shape(const Problem& problem, std::int64_t tokens, std::int64_t pairs, const Gpu& gpu);

/// The entry that the variable MOIETY_CUDA_TILE names, for tests and measurements.
std::optional<int> forced_tile_shape(const Problem& problem, const Gpu& gpu);

}  // namespace moiety::cuda
