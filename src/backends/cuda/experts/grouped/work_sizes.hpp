// How a job is cut into steps and tickets. Results do not depend on any of it.
#pragma once

#include <cstdint>

#include "backends/cuda/experts/grouped/tile_shapes.hpp"
#include "backends/cuda/plan/plan.hpp"

namespace moiety::cuda {

/// Cuts a block's shared memory into stages, once the tickets are sized.
void size_stages(const TileShape& shape, int shared_bytes, int bytes_before_stages, ExpertsParams& params);

/// Sets the size of the tickets, their order and their use of L2. The routed experts expect `pairs`.
void size_work(const TileShape& shape, std::int64_t pairs, int sms, ExpertsParams& params);

/// What is worth fetching while a short plan is made.
HeadStart head_start_of(const ExpertsParams& params);

}  // namespace moiety::cuda
