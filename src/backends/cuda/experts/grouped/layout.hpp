// Where everything of one call of the grouped path lies in its workspace.
#pragma once

#include "backends/cuda/params/experts_params.hpp"
#include "moiety/backend.hpp"

namespace moiety::cuda {

/// An expert set's intermediate results, each [T, k, width] with rows that start on 16 bytes. They are in the batch's
/// order for a layer with hooks, and otherwise in sorted order.
struct SetBuffers {
  TensorView gate_up;  // only for hooks
  TensorView activations;
  TensorView outputs;
};

struct GroupedLayout {
  TensorView input;  // for a batch whose own input the kernel cannot read
  SetBuffers buffers[kExpertSets];
  int* live_rows;
  std::size_t bytes;
};

/// It needs only the sizes in `params`, and points them to the plan's lists, the shrunk rows and the transformed
/// inputs. It holds for every tile shape. With a null workspace only `bytes` means anything.
GroupedLayout lay_out_grouped(const Problem& problem, void* workspace, ExpertsParams& params);

}  // namespace moiety::cuda
