// What a backward pass of a sample gives, and the checks that hold it to the reference's.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "properties/engine.hpp"
#include "properties/subject.hpp"

namespace moiety::test {

/// One result of a backward. Its first axis is the tokens, or a factor's experts.
struct Gradient {
  std::string name;  ///< such as "input" or "gate.a"
  int adapter = -1;  ///< of a factor
  std::int64_t slices = 0;
  std::vector<float> values;
};

/// Which results a backward is asked for.
struct Wanted {
  bool input = true;
  bool weights = true;         ///< those of the routing and of the shared expert
  std::optional<int> adapter;  ///< all by default, and -1 for none
  bool a = true;
  bool b = true;
};

/// A forward of a subject that saves, and backward passes of it. The gradient of token t's output is made of the input
/// of the sample's stranger t, or is NaN if the token's own input is.
class TrainingStep {
 public:
  TrainingStep(Subject& subject, const Tokens& tokens);

  const std::vector<float>& output() const { return output_; }
  /// Empty without a router.
  const std::vector<float>& logits() const { return logits_; }
  /// Takes over what another back end's forward has saved, and with that its routing and its roundings.
  void adopt_saved(const TrainingStep& other);
  /// Adds a failure if it writes outside its results or workspace, or reports a fault.
  std::vector<Gradient> backward(const Wanted& wanted = {}, Scratch scratch = Scratch::kOnes);

 private:
  Subject& subject_;
  Tensors tensors_;
  Batch batch_;
  Saved saved_;
  TensorView output_gradient_;
  TensorView logits_gradient_;
  std::vector<float> output_;
  std::vector<float> logits_;
};

/// The reference's gradients of a sample, which the scenario's engines share.
class ExpectedGradients {
 public:
  explicit ExpectedGradients(const Sample& sample);

  const std::vector<float>& logits() const { return step_.logits(); }
  const std::vector<Gradient>& after(const TrainingStep& forward);

 private:
  const Sample& sample_;
  Subject reference_;
  TrainingStep step_;
  std::vector<Gradient> gradients_;
};

/// Empty if all is right, and else a report.
std::string check_gradients(const Engine& engine, const Sample& sample, ExpectedGradients& expected);

}  // namespace moiety::test
