// What a built-in back end does for `Linear::add_update`: outputs += scale * B A input, with an adapter for each token.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/adapter_table.hpp"
#include "moiety/linear.hpp"

namespace moiety {

struct UpdateProblem {
  LinearShape shape;
  std::array<const Factors*, kMaxOutputs> tables{};  // null without a pool
  int max_rank = 0;
  int threads = 1;
  FaultFlags* faults = nullptr;

  int outputs() const { return static_cast<int>(shape.outs.size()); }
};

/// Consecutive tokens of a checked batch that names adapters. On a GPU the ids' values are unchecked.
struct UpdateCall {
  const LinearBatch& batch;
  const SlotLookup& slots;
  std::int64_t first;
  std::int64_t tokens;  // 1 to `Updater::most_tokens`
  void* workspace;      // aligned
  Stream stream;
};

class Updater {
 public:
  virtual ~Updater() = default;
  /// A longer batch takes several calls, which bounds the workspace.
  virtual std::int64_t most_tokens() const = 0;
  virtual std::size_t workspace_bytes(std::int64_t tokens) const = 0;
  virtual void run(const UpdateCall& call) const = 0;
  /// Makes the stream wait for `outputs_ready`. `run` does that itself, before it touches an output.
  virtual void wait_for_outputs(const LinearBatch& /*batch*/, Stream /*stream*/) const {}
};

/// `problem` outlives the result.
std::unique_ptr<Updater> make_reference_updater(const UpdateProblem& problem);
std::unique_ptr<Updater> make_cpu_updater(const UpdateProblem& problem);
std::unique_ptr<Updater> make_cuda_updater(const UpdateProblem& problem);

}  // namespace moiety
