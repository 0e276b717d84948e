// The plan leaves the rows of an expert and an adapter in an order that varies from run to run. A factor's gradient is
// a sum over those rows, so a backward pass sorts them again, into an order that depends on the batch alone.
#pragma once

#include "backends/cuda/params/experts_params.hpp"

namespace moiety::cuda {

struct RowOrder {
  int bins;             // bin 0 is for tokens without an adapter, and bin s + 1 for slot s
  std::uint32_t* keys;  // scratch: the set's pairs, rounded up to 4
  int* first_rows;      // [E, bins + 1]: where each bin's rows begin, and then where the expert's end
  float* weight_of_row;
};

/// Rewrites the lists of rows that the plan made for `set`. Its tiles and rank chunks still hold. A row's weight is
/// `scale` times its pair's, which is 1 if there are no `weights`.
void launch_order_rows(const ExpertSet& set, const SlotLookup& slots, const Strided& weights, float scale,
                       FaultFlags* faults, const RowOrder& order, Stream stream);

}  // namespace moiety::cuda
