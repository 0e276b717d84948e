// The plan sorts each expert set's pairs by (expert, adapter), and cuts them into tiles, rank chunks and shrinks.
#pragma once

#include "backends/cuda/params/experts_params.hpp"
#include "backends/cuda/params/live_rows.hpp"
#include "core/arena.hpp"
#include "moiety/backend.hpp"

namespace moiety::cuda {

/// A block counts each of its experts' adapters in shared memory.
int most_slots_of_plan(int experts, int shared_bytes);

/// Once for a device, before its first plan.
void prepare_plan(int device);

/// Takes room for every list that the plan writes, and points `params` to it. They need only their sizes. It returns
/// the place for the count of rows in use, which `launch_plan` takes.
int* take_plan(Arena& arena, const Problem& problem, ExpertsParams& params);

/// The path must have set `tile_rows`, `rank_chunks_per_shrink` and `rows_per_shrink`. It returns what later kernels
/// need to walk only the rows in use.
LiveRows launch_plan(ExpertsParams& params, int* live_rows, Stream stream);

}  // namespace moiety::cuda
