#include "backends/cuda/backward/dense.hpp"

#include "backends/cuda/backward/pass.hpp"
#include "backends/cuda/runtime/api.hpp"

namespace moiety::cuda {
namespace {

/// A shared expert that has only `down`, with a shape and a dtype but no address.
Problem as_shared_expert(const DenseProblem& dense) {
  return {.device = dense.device,
          .shared = {.down = {.weight = TensorView::contiguous(nullptr, dense.dtype, dense.device,
                                                               {1, dense.out, dense.in})}},
          .max_adapters = dense.max_adapters,
          .max_rank = dense.max_rank,
          .max_sms = dense.max_sms};
}

FrozenWeights dense_weights(const DenseProblem& dense) {
  FrozenWeights weights;
  FrozenMatrices& frozen = weights[kShared][kDownPhase];
  frozen = {.count = 1, .out = static_cast<int>(dense.out), .in = static_cast<int>(dense.in)};
  if (!dense.weight.defined()) return weights;
  const TensorView matrix = dense.weight.repeat(0);
  if (matrix.dtype == dense.dtype && is_readable_in_place(matrix)) {
    frozen.in_place = PlainWeights({}, matrix).rows();
  } else {
    frozen.readers[0] = WeightReader({.weight = matrix});
  }
  return weights;
}

class DenseBackward final : public Differentiable {
 public:
  DenseBackward(const DenseProblem& dense, Engine engine)
      : problem_(as_shared_expert(dense)), weights_(dense_weights(dense)), pass_(problem_, gpu_of(problem_, engine)) {}

  std::size_t backward_workspace_bytes(std::int64_t tokens) const override {
    return pass_.workspace_bytes(tokens, weights_);
  }
  void backward(const BackwardCall& call) const override { pass_.run(call, weights_); }

 private:
  const Problem problem_;
  const FrozenWeights weights_;
  const BackwardPass pass_;
};

}  // namespace

std::unique_ptr<Differentiable> make_dense_backward(const DenseProblem& problem, Engine engine) {
  const DeviceGuard guard(problem.device.index);
  return std::make_unique<DenseBackward>(problem, engine);
}

}  // namespace moiety::cuda
