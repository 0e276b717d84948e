#pragma once

#include "layer/compute/adapted_runner.hpp"

namespace moiety {

/// One call of an `AdaptedLinear`. The tensors are of any float type, with any strides.
struct ProductBatch {
  TensorView input;  // [T, in]
  AdapterChoice adapters;
  TensorView output;  // [T, out]
  TensorView addend;  // optional, [T, out]
};

/// A dense product with an adapter for each token: output = W x + bias + scale * B A x + addend.
///
/// The built-in back ends run it with the kernels of the experts, as a shared expert that has only `down`. So it takes
/// every weight format, and a token's bits do not depend on its batch.
class AdaptedLinear {
 public:
  /// `matrix` is checked, and is [1, out, in]. The pool of `state` keeps its adapters under `target`.
  AdaptedLinear(const LayerState& state, const Projection& matrix, Target target, const BuiltinBackend& backend);

  /// The batch is checked and not empty, and the workspace is aligned. The caller holds the layer's `SwapLock`.
  void run(const ProductBatch& batch, Workspace workspace, Stream stream) const;

  /// It sizes the workspace, keeps any copy of the weights and runs the backward, as for experts.
  AdaptedRunner& runner() { return runner_; }
  const AdaptedRunner& runner() const { return runner_; }

 private:
  AdaptedRunner runner_;
};

}  // namespace moiety
