// A path is one way to run the experts on a GPU. Each has a folder here, and runner.cpp lists them. A path owns its
// heuristics, the layout of its workspace and its launches, and calls the plan and the combine if it wants them.
//
// Every path must give a token the same bits, since the batch decides which path runs.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/params/experts_params.hpp"
#include "backends/cuda/params/gpu.hpp"
#include "backends/cuda/weights/device_weights.hpp"
#include "core/builtin.hpp"

namespace moiety::cuda {

/// What a path is made from. The runner owns the problem and the weights, which outlive its paths.
struct PathContext {
  const Problem& problem;
  const DeviceWeights& weights;
  Gpu gpu;
};

/// It is made and run with its GPU as the current one. Threads may call it at once.
///
/// `params` are what describe.hpp makes of the call: its sizes, weights and batch, but no buffers and no tiling.
class Path {
 public:
  virtual ~Path() = default;

  /// Whether it would give this call the right result.
  virtual bool accepts(const Call& call, const ExpertsParams& params) const = 0;
  /// Whether it should take a call that it accepts, or leave it to a later path. A forced path is not asked.
  virtual bool is_fast_for(const Call& /*call*/, const ExpertsParams& /*params*/) const { return true; }
  /// Enough for any call that it accepts of up to `tokens`, so it must not fall as they grow. Slabs have a `top_k`
  /// of 1.
  virtual std::size_t workspace_bytes(std::int64_t tokens, int top_k) const = 0;
  /// Completes `params`, and launches on `call.stream`. A graph may be capturing it, so it must not allocate or wait.
  /// The workspace holds whatever any path left there.
  virtual void run(const Call& call, ExpertsParams& params) const = 0;
};

}  // namespace moiety::cuda
