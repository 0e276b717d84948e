// What a built-in back end does for a call of `Linear`. An updater adds scale * B A input to the outputs, with an
// adapter for each token. A product computes the outputs whole.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "core/adapter_table.hpp"
#include "moiety/linear.hpp"

namespace moiety {

struct LinearProblem {
  LinearShape shape;
  std::array<const Factors*, kMaxOutputs> tables{};  // null without a pool
  int max_rank = 0;
  int threads = 1;
  int max_sms = 0;
  FaultFlags* faults = nullptr;

  int outputs() const { return static_cast<int>(shape.outs.size()); }
};

/// Consecutive tokens of a checked batch, which for an updater names adapters. On a GPU the ids' values are unchecked.
struct LinearCall {
  const LinearBatch& batch;
  const SlotLookup& slots;
  std::int64_t first;
  std::int64_t tokens;  // 1 to `LinearRunner::most_tokens`
  void* workspace;      // aligned
  Stream stream;
};

class LinearRunner {
 public:
  virtual ~LinearRunner() = default;
  /// A longer batch takes several calls, which bounds the workspace.
  virtual std::int64_t most_tokens() const = 0;
  virtual std::size_t workspace_bytes(std::int64_t tokens) const = 0;
  virtual void run(const LinearCall& call) const = 0;
  /// Makes the stream wait for `outputs_ready`. `run` does that itself, before it touches an output.
  virtual void wait_for_outputs(const LinearBatch& /*batch*/, Stream /*stream*/) const {}
  /// A product may keep a copy of its weights.
  virtual void weights_changed(Stream /*stream*/) const {}
  virtual std::size_t copied_bytes() const { return 0; }
};

/// `problem` outlives the result.
std::unique_ptr<LinearRunner> make_reference_updater(const LinearProblem& problem);
std::unique_ptr<LinearRunner> make_cpu_updater(const LinearProblem& problem);
std::unique_ptr<LinearRunner> make_cuda_updater(const LinearProblem& problem);
/// Null unless the GPU is a Hopper and all weights are plain.
std::unique_ptr<LinearRunner> make_cuda_product(const LinearProblem& problem, std::span<const Projection> weights);

}  // namespace moiety
