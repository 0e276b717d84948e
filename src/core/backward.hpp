// What the built-in back ends do for a backward pass. The base weights are frozen, so the gradients are those of the
// input, the routing weights and the adapters' factors.
//
// Every sum has a fixed order, so a call gives the same bits each time. A token reaches only its own rows of the
// results and its own adapter's gradients, even if it or its adapter is NaN.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/arena.hpp"
#include "moiety/backend.hpp"

namespace moiety {

/// Room for what a forward keeps of one expert set: gate and then up, with bias and adapters but before the activation,
/// as [T, k, 2, I] in the experts' dtype, or [T, k, 1, I] without a gate. Each run of I values starts on 16 bytes.
inline TensorView take_preactivations(Arena& arena, const ExpertWeights& weights, Device device, std::int64_t tokens,
                                      std::int64_t top_k) {
  const std::int64_t matrices = weights.gated() ? 2 : 1;
  const std::int64_t pitch = round_up(weights.width(), 8);
  return {arena.take<std::byte>(tokens * top_k * matrices * pitch * size_of(weights.dtype())),
          weights.dtype(),
          device,
          4,
          {tokens, top_k, matrices, weights.width()},
          {top_k * matrices * pitch, matrices * pitch, pitch, 1}};
}

/// Where the gradients of one adapter's factors go. Each view is optional, has its factor's shape, and is of any float
/// type with any strides; `Lora::scale` is not read. A first axis of 1 gets the sum over the experts. If gate and up
/// have the same view as `a`, it gets the sum of both.
struct ExpertGradients {
  Lora gate;
  Lora up;
  Lora down;
};

struct SlotGradients {
  int slot = 0;
  ExpertGradients routed;
  ExpertGradients shared;  // a dense product's are `shared.down`
};

/// One call, already validated, with at least one token, a routing in place of slabs, and an input of floats. On a GPU
/// the ids' values are unchecked. The tensors are of any float type, with any strides, and each result is optional.
struct BackwardCall {
  const Batch& batch;  // as the forward had it; `output` is not read
  const Fused& fused;  // as the forward had it, except that `addend` is added to `input_gradient`, and may be it
  TensorView output_gradient;          // of the shape of the forward's output
  TensorView input_gradient;           // [T, in]
  TensorView routing_gradient;         // [T, k], of `Routing::weights`; 0 for a skipped pair
  TensorView shared_weights_gradient;  // [T]
  /// Each slot at most once. The views are written whole, with zeros where no token reaches. The tokens of an adapter
  /// that is not listed still get their other gradients.
  std::span<const SlotGradients> factors;
  bool accumulates = false;  // add to `factors`, as every chunk of a batch but the first must
  Workspace workspace;       // aligned to 256 bytes
  Stream stream;
};

/// The runners of the built-in back ends are this too. With `fp8_activations` it ignores their rounding.
class Differentiable {
 public:
  virtual ~Differentiable() = default;
  /// Must not fall as `tokens` grows.
  virtual std::size_t backward_workspace_bytes(std::int64_t tokens) const = 0;
  /// It neither allocates nor synchronises, and threads may call it at once.
  virtual void backward(const BackwardCall& call) const = 0;
};

/// A dense product that no runner computes: a router's, or a `Linear`'s fused product or bare update. Its backward is
/// called as that of a shared expert that has only `down`.
struct DenseProblem {
  Device device;
  DType dtype = DType::kBF16;  // of the adapters
  std::int64_t in = 0;
  std::int64_t out = 0;
  TensorView weight;  // [out, in], any float type and strides, read in place; not given for the update alone
  int threads = 1;
  int max_adapters = 0;
  int max_rank = 0;
  int max_sms = 0;
};

}  // namespace moiety
