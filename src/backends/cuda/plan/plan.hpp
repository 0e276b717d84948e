// The plan sorts each bank's pairs by (expert, adapter), and cuts them into tiles, strips and shrinks.
#pragma once

#include "backends/cuda/job.hpp"

namespace moiety::cuda {

/// Each once for a device, before its first plan.
void prepare_long_plan();
void prepare_short_plan();

void launch_long_plan(const Job& job, Stream stream);

/// Whether a warp has a lane for each pair. In such a batch the plan's latency is much of the whole time.
inline bool is_short(const Job& job) { return job.banks[kRouted].rows <= 32 && job.tokens <= 32; }

/// The first bytes of each gate and up row, or block of records, of the chosen experts. Fetching them into L2 keeps
/// memory busy while the plan is made.
struct HeadStart {
  WeightRows weights;
  int matrices;
  int rows;
  int row_bytes;  // 0 for no head start
};

/// It makes one plan block for each bank.
void launch_short_plan(const Job& job, const HeadStart& head_start, Stream stream);

}  // namespace moiety::cuda
