#pragma once

#include <cstdint>
#include <optional>

#include "backends/cuda/job.hpp"
#include "moiety/backend.hpp"

namespace moiety::cuda {

/// The entry of kTileShapes for a batch. Results do not depend on it.
int choose_tile_shape(const Problem& problem, std::int64_t tokens, int sms);

/// Sets the order of the tickets and their use of L2. Results do not depend on these either.
void choose_order(const Problem& problem, Job& job);

/// The entry that the variable MOIETY_CUDA_TILE names, for tests and measurements.
std::optional<int> forced_tile_shape(const Problem& problem);

}  // namespace moiety::cuda
