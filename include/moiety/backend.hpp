// For writing a back end. It needs to know nothing of adapters: they reach it as hooks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "moiety/batch.hpp"
#include "moiety/config.hpp"

namespace moiety {

/// What is fixed when a layer is made, already validated.
struct Problem {
  Device device;
  ExpertsConfig config;
  ExpertWeights routed;
  ExpertWeights shared;  ///< optional
  int threads = 1;
  int max_adapters = 0;
  int max_rank = 0;
  bool hooked = false;  ///< calls will carry hooks
  bool fp8_activations = false;
  int max_sms = 0;  ///< 0 for all

  bool quantized() const { return routed.quantized() || shared.quantized(); }
};

struct Fused;

/// One call, already validated, with at least one token. On a GPU the ids' values are unchecked.
struct Call {
  const Batch& batch;
  const Hooks& hooks;   ///< call those that are set: for the routed experts, then for the shared one
  Workspace workspace;  ///< aligned to 256 bytes
  Stream stream;
  const Fused& fused;  ///< for the built-in back ends
};

/// A back end made ready for one problem.
class Runner {
 public:
  virtual ~Runner() = default;
  /// Must not fall as `tokens` grows.
  virtual std::size_t workspace_bytes(std::int64_t tokens) const = 0;
  /// For a runner that reads `Batch::slab_counts` itself. Others get slabs expanded into a routing.
  virtual std::optional<std::size_t> slab_workspace_bytes(std::int64_t /*rows*/) const { return std::nullopt; }
  /// Threads may call it at once.
  virtual void run(const Call& call) const = 0;
  /// For a runner that keeps a copy of the weights.
  virtual std::size_t copied_bytes() const { return 0; }
  virtual void weights_changed(Stream /*stream*/) {}
  /// A loaded layer offers to free the tensors of the quantised projections, bar their biases. A runner that has
  /// finished repacking them answers true, and never reads them again, not even in `weights_changed`.
  virtual bool release_quantized_weights() { return false; }
};

class Backend {
 public:
  virtual ~Backend() = default;
  virtual std::string name() const = 0;
  /// The reason why it cannot run `problem`, or nothing if it can.
  virtual std::optional<std::string> why_not(const Problem& problem) const = 0;
  virtual std::unique_ptr<Runner> prepare(const Problem& problem) const = 0;
  /// Only a back end that says so is offered quantised weights.
  virtual bool reads_quantized_weights() const { return false; }
};

/// Lets `Options::backend` name it. "auto" tries it after the built-in back ends.
void register_backend(std::shared_ptr<const Backend> backend);
std::vector<std::string> backend_names();

}  // namespace moiety
