#pragma once

#include <memory>
#include <string>
#include <vector>

#include "layer/context.hpp"
#include "layer/registry.hpp"

namespace moiety {

/// The views of a quantised projection that a runner may release; none for a plain one.
std::vector<TensorView*> quantized_views(Projection& projection);

/// One runner, joined to its adapters and hooks.
class Stage {
 public:
  /// Routed experts, a shared one, or both, on the back end that `options` asks for.
  Stage(const Context& context, const ExpertsConfig& config, const ExpertWeights& routed, const ExpertWeights& shared,
        const Options& options);
  /// A linear map with the adapters of `target`, on the built-in back end `backend`.
  Stage(const Context& context, const Projection& projection, Target target, const std::string& backend);
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;

  const Problem& problem() const { return problem_; }
  const BackendChoice& choice() const { return choice_; }
  Runner& runner() const { return *runner_; }

  /// The batch is checked and not empty, and the workspace aligned.
  void run(const Batch& batch, Workspace workspace, Stream stream, const TensorView& addend = {}) const;
  void weights_changed(Stream stream) const;
  /// See Runner::release_quantized_weights. Adds the addresses of the tensors that may now be freed.
  void release_quantized_weights(std::vector<const void*>& released);

 private:
  Stage(const Context& context, const ExpertsConfig& config, const ExpertWeights& routed, const ExpertWeights& shared,
        const Options& options, const ExpertFactors& shared_factors);

  void hook_adapters_in();
  void add_lora(const HookCall& call, const Factors* factors, const TensorView& input, const TensorView& values,
                bool weighted) const;

  const Context& context_;
  Problem problem_;
  BackendChoice choice_;
  ExpertFactors routed_factors_;
  ExpertFactors shared_factors_;
  bool fuses_adapters_ = true;
  Hooks hooks_;
  std::unique_ptr<Runner> runner_;
};

}  // namespace moiety
