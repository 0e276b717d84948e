// Where everything of a backward pass lies in its workspace.
#pragma once

#include <span>

#include "backends/cuda/backward/frozen_weights.hpp"
#include "backends/cuda/backward/order.hpp"
#include "backends/cuda/backward/routing_weights.hpp"

namespace moiety::cuda {

/// An expert set's intermediate results, in sorted order.
struct GradientBuffers {
  Rows hidden;   // the gradient of down's input. Where up comes before it, the weighted activations instead
  Rows gate_up;  // the gradient of the pre-activations, each matrix's padded to whole k-tiles
  Rows input;    // the gradient of up's input
  std::uint16_t* shrunk_inputs[kPhases];  // as in the forward. `GemmParams::shrunk` has the shrunk gradients
  float* weight_shares;                   // see ActivationGradient
  RowOrder order;
};

struct BackwardLayout {
  static constexpr int kCounters = kMaxPlanBlocks * kPhases;

  TensorView input;  // these two are for tensors that the kernels cannot read in place
  TensorView output_gradient;
  GradientBuffers buffers[kExpertSets];
  int* live_rows;
  int* counters;  // `Plan::next_work_id` for each launch of a transposed GEMM
  std::span<std::uint16_t> plain_weights;
  std::span<float> partial_sums;
  std::size_t bytes;
};

/// It needs only the sizes in `params`, and points them to the plan's lists and the shrunk gradients. With a null
/// workspace only `bytes` means anything.
BackwardLayout lay_out_backward(const Problem& problem, const FrozenWeights& weights, void* workspace,
                                ExpertsParams& params);

}  // namespace moiety::cuda
