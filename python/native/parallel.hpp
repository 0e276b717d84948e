// Communicators, dispatchers written in Python, and calls in steps.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "call.hpp"

namespace moiety::python {

/// A call whose arrays are converted. Making it sends nothing.
class Steps {
 public:
  Steps(const Layer& layer, const Callee& callee, nb::dict arrays, std::vector<std::int64_t> token_counts,
        Stream stream);
  ~Steps();

  /// With `whole` these make the whole call, and `combine` only hands over the output.
  void dispatch(bool whole);
  void decline(const std::string& reason, bool whole);
  void run_experts();
  void combine();

 private:
  template <class Step>
  void resumed(Step step);

  const Layer& layer_;
  Stream stream_;
  std::vector<std::int64_t> token_counts_;
  PythonCall call_;
  LayerBatch batch_;
  Workspace workspace_;
  std::optional<PendingCall> pending_;
};

void bind_parallel(nb::module_& module);

}  // namespace moiety::python
