// A sample on one back end, ready to run any tokens.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "properties/layouts.hpp"
#include "properties/sample.hpp"

namespace moiety::test {

/// What a token gets.
struct Result {
  std::vector<float> output;
  std::vector<std::int64_t> experts;  ///< these two if the router chose them
  std::vector<float> weights;
};

using Results = std::vector<Result>;

/// What the workspace holds before a call.
enum class Scratch { kOnes, kZeros, kLastCall };

class Subject {
 public:
  /// The reference gets the sample's plain layouts, and calls in f32. Other back ends get the scenario's.
  Subject(const Sample& sample, const std::string& backend, int threads = 1, std::size_t max_workspace_bytes = 0);

  /// Adds a failure if the call writes outside its output or workspace, or reports a fault.
  Results run(const Tokens& tokens, Scratch scratch = Scratch::kOnes);

  std::size_t workspace_bytes(std::int64_t tokens) const;
  std::size_t backward_workspace_bytes(std::int64_t tokens) const;
  /// Attaches factors of NaN in place of that adapter's.
  void spoil_adapter(int id);

 private:
  friend class TrainingStep;
  static constexpr std::int64_t kGuardBytes = 4096;

  /// The first `bytes` of `memory`, with a guard after them.
  static Workspace guarded(Workspace memory, std::size_t bytes, Device device);
  /// Adds a failure if a call has reported a fault, or has written to the guard after `memory`.
  void check_call(Workspace memory, const std::string& call);
  Batch place_batch(Tensors& tensors, const Tokens& tokens, Placed& output) const;
  Workspace prepare_workspace(std::size_t bytes, Scratch scratch);

  const Sample& sample_;
  Scenario scenario_;
  Device device_;
  Tensors tensors_;
  Tensor workspace_;
  std::optional<Experts> experts_;
  std::optional<Layer> layer_;
};

}  // namespace moiety::test
