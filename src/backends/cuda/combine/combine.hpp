#pragma once

#include <cstdint>

#include "backends/cuda/params/experts_params.hpp"
#include "backends/cuda/params/live_rows.hpp"

namespace moiety::cuda {

/// One expert set's share of the sum.
struct Terms {
  const void* rows = nullptr;  // null if the layer has no such set
  const int* row_of_pair = nullptr;
  Strided weights;  // 1 where not given
};

struct Combine {
  int tokens;
  int top_k;
  int hidden;
  DType row_dtype;  // f32 rows are a hook's, and lie in the batch's order; others lie in sorted order
  std::int64_t row_pitch;
  Terms terms[kExpertSets];
  float routed_scale;
  bool separate;  // each routed term is an output row of its own
  bool masked;    // a token whose first choice is skipped is not written
  LiveRows live;
  Strided addend;
  Strided output;
  std::int64_t output_choice_stride;
};

/// Each token sums its terms in f32, in the order of its routing. Atomic additions would give no fixed order.
void launch_combine(const Combine& combine, Stream stream);

}  // namespace moiety::cuda
