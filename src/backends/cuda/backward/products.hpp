// A backward pass's launches of the grouped kernel: the transposed GEMMs, and the forward's shrinks once more.
#pragma once

#include "backends/cuda/backward/layout.hpp"
#include "backends/cuda/experts/grouped/tile_shapes.hpp"

namespace moiety::cuda {

class BackwardProducts {
 public:
  BackwardProducts(const Problem& problem, const Gpu& gpu);

  /// Completes `params`, which describe the transposed GEMMs, with all that depends on the tile shape.
  void fit_params(ExpertsParams& params) const;

  /// Shrinks one GEMM's output gradient. With `multiplies` it also gives the gradient of the GEMM's input.
  void run_transposed(ExpertsParams params, ExpertSetIndex set, Phase phase, const FrozenMatrices& weights,
                      const BackwardLayout& layout, bool multiplies, Stream stream) const;
  /// Only the shrinks, of both phases, for `params` that describe the forward's inputs.
  void run_shrinks(ExpertsParams params, Stream stream) const;

 private:
  const DType dtype_;
  const Gpu gpu_;
  const int shape_;
  const GroupedKernel transposed_;
  const GroupedKernel forward_;  // of the same shape
};

}  // namespace moiety::cuda
