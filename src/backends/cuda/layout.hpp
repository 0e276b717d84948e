// Where everything of one call lies in its workspace.
#pragma once

#include "backends/cuda/experts/gemv/launches.hpp"
#include "moiety/backend.hpp"

namespace moiety::cuda {

inline const ExpertWeights& weights_of(const Problem& problem, int set) {
  return set == kRouted ? problem.routed : problem.shared;
}
inline DType weights_dtype(const Problem& problem) {
  return (problem.routed.defined() ? problem.routed : problem.shared).dtype();
}

/// A bank's intermediate results, each [T, k, width] with rows that start on 16 bytes. They are in the batch's order
/// for a layer with hooks, and otherwise in sorted order.
struct SetBuffers {
  TensorView gate_up;  // only for hooks
  TensorView activations;
  TensorView outputs;
};

struct Layout {
  ExpertsParams params;  // with its sizes and its lists, but nothing of the tile shape, the weights or the batch
  TensorView input;      // for a batch whose own input the kernel cannot read
  SetBuffers buffers[kExpertSets];
  int* live_rows;
  GemvHandoff gemv_handoff;
  std::size_t bytes;
};

/// It holds for every tile shape. Slabs have a `top_k` of 1. With a null workspace only `bytes` means anything.
Layout lay_out(const Problem& problem, std::int64_t tokens, int top_k, void* workspace);

}  // namespace moiety::cuda
