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
  Subject(const Sample& sample, const std::string& backend, int threads = 1);

  /// Adds a failure if the call writes outside its output or workspace, or reports a fault.
  Results run(const Tokens& tokens, Scratch scratch = Scratch::kOnes);

 private:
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
