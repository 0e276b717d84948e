// The backward pass of the experts, or of a dense product as a shared expert that has only `down`:
//
//   plan, order    the forward's plan, with each adapter's rows in a fixed order
//   down^T         the output's gradient times the adapted down
//   activation     with the kept pre-activations: their gradient, the activations, and the routing weights' gradient
//   gate_up^T      that gradient times the adapted gate and up
//   combine        each token's sum of those rows
//   shrinks        the input and the activations times A, as in the forward
//   factors        the sums over each adapter's rows
#pragma once

#include "backends/cuda/backward/products.hpp"
#include "core/backward.hpp"

namespace moiety::cuda {

class BackwardPass {
 public:
  /// With its GPU as the current one. It reads only the problem's shapes and biases, and `problem` outlives it.
  BackwardPass(const Problem& problem, const Gpu& gpu);

  std::size_t workspace_bytes(std::int64_t tokens, const FrozenWeights& weights) const;
  void run(const BackwardCall& call, const FrozenWeights& weights) const;

 private:
  const Problem& problem_;
  BackwardProducts products_;
};

}  // namespace moiety::cuda
