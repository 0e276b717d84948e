// The plan's two kernels, between which plan.cpp chooses.
#pragma once

#include "backends/cuda/params/experts_params.hpp"

namespace moiety::cuda {

inline constexpr int kMinTileRows = 16;  // of any tile shape

inline int experts_per_plan_block(int experts) { return ceil_div(experts, kMaxPlanBlocks - 1); }

/// Each once for a device, before its first plan.
void prepare_long_plan(int shared_bytes);
void prepare_short_plan();

/// `live_rows` receives how many of the routed set's rows are in use. With slabs, masked rows get no `row_of_pair`.
void launch_long_plan(const ExpertsParams& params, int* live_rows, Stream stream);

/// Whether a warp has a lane for each pair. In such a batch the plan's latency is much of the whole time.
inline bool is_short(const ExpertsParams& params) {
  return params.sets[kRouted].rows <= 32 && params.tokens <= 32 && !params.sets[kRouted].lookup.slab_counts;
}

/// The first bytes of each gate and up row, or of each packed m-tile, of the chosen experts. Prefetching them into L2
/// keeps DRAM busy while the plan is made.
struct HeadStart {
  WeightRows weights;
  int matrices;
  int rows;
  int row_bytes;  // 0 for no head start
};

/// It makes one `PlanBlock` for each expert set.
void launch_short_plan(const ExpertsParams& params, const HeadStart& head_start, Stream stream);

}  // namespace moiety::cuda
