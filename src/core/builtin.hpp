// What the built-in back ends do beyond `Backend`: fuse adapters, route, and serve the steps of `ExpertChain`.
//
// For those steps their `Problem` may have a shared expert and no routed ones (top_k is then 0 and the batch has no
// routing). For `AdaptedLinear` that shared expert has only `down`: a linear map from [T, width] to [T, hidden].
#pragma once

#include <cstdint>
#include <memory>

#include "core/adapter_table.hpp"
#include "core/backward.hpp"
#include "core/expanded_ids.hpp"
#include "moiety/backend.hpp"

namespace moiety {

struct Fused {
  SlotLookup slots;  // names no adapter when they are applied as hooks
  ExpertFactors routed;
  ExpertFactors shared;
  int mean_rank = 0;             // of the loaded adapters. Only speed may depend on it: a graph outlives them
  TensorView addend;             // optional, [T, H], any float type: added to the output, last
  FaultFlags* faults = nullptr;  // where a GPU back end reports bad ids
  bool masked = false;  // the batch is slabs, perhaps expanded: a token whose first choice is skipped is not written
  // Optional, from `take_preactivations`. A forward writes them, which changes no bit of its output, and a backward
  // reads them. The rows of skipped pairs hold anything.
  TensorView routed_preactivations;
  TensorView shared_preactivations;
};

struct RouterProblem {
  Device device;
  RouterConfig config;
  RouterWeights weights;
  int top_k = 0;
  int threads = 1;
  int max_adapters = 0;
  int max_rank = 0;
  DType adapter_dtype = DType::kBF16;
};

struct RouterCall {
  TensorView input;           // [T, H]
  TensorView logits;          // optional, [T, E]: stands for W x and its adapter; the cap and the bias still apply
  TensorView kept_logits;     // optional, [T, E] f32, contiguous, to fill: W x and its adapter, before cap and bias
  Routing routing;            // to fill; not given when only the shared gate is wanted
  TensorView shared_weights;  // [T] f32, to fill; given when the weights have a shared gate and it is wanted
  SlotLookup slots;
  const Factors* router_factors = nullptr;
  const Factors* shared_gate_factors = nullptr;
  FaultFlags* faults = nullptr;
  Workspace workspace;
  Stream stream;
};

/// Reads its weights in place. A token's experts are distinct and valid, also for NaN logits, and come best first.
class Router {
 public:
  virtual ~Router() = default;
  virtual std::size_t workspace_bytes(std::int64_t tokens) const = 0;
  virtual void route(const RouterCall& call) const = 0;
};

/// values[t, j] += input_weights[t, j] * scale * B A input[t, j], for the expert and the slot of each pair that has
/// both. The building block of adapters as hooks.
struct LoraUpdate {
  TensorView input;       // [T, k, in], any float type and strides
  TensorView values;      // [T, k, out], f32, any strides
  Strided input_weights;  // optional
  ExpertLookup experts;   // without ids, every pair has expert 0
  SlotLookup slots;
  const Factors* factors = nullptr;
  DType factor_dtype = DType::kBF16;
  int threads = 1;
  FaultFlags* faults = nullptr;
  Stream stream;
};

class BuiltinBackend : public Backend {
 public:
  virtual std::unique_ptr<Router> prepare_router(const RouterProblem& problem) const = 0;
  virtual void add_lora(const LoraUpdate& update) const = 0;
  virtual std::unique_ptr<Differentiable> prepare_dense_backward(const DenseProblem& problem) const = 0;
  /// By default on the host, where the batch is already checked.
  virtual void expand_ids(const ExpandedIds& expanded, Device /*device*/, FaultFlags* /*faults*/,
                          Stream /*stream*/) const {
    for (int row = 0; row < expanded.tokens; ++row) expanded.write(row);
  }
};

}  // namespace moiety
