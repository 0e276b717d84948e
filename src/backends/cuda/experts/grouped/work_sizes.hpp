// How a call is cut into work ids and stages. Results do not depend on any of it.
#pragma once

#include <cstdint>

#include "backends/cuda/experts/grouped/tile_shapes.hpp"

namespace moiety::cuda {

/// Cuts a block's shared memory into stages. It must follow `size_work`.
void size_stages(const TileShape& shape, int shared_bytes, int bytes_before_stages, ExpertsParams& params);

/// Sets the size and the order of the work ids. The routed experts expect `pairs`.
void size_work(const TileShape& shape, std::int64_t pairs, int sms, ExpertsParams& params);

}  // namespace moiety::cuda
