#pragma once

#include <memory>

#include "backends/cpu/experts.hpp"

namespace moiety::cpu {

/// It reads the weights as the sets hold them, so they must outlive it. Either may be null.
std::unique_ptr<Differentiable> make_backward(const ExpertsConfig& config, const ExpertSet* routed,
                                              const ExpertSet* shared, const BackwardKernels& kernels);
std::unique_ptr<Differentiable> make_backward(const DenseProblem& problem, const Isa& isa);

}  // namespace moiety::cpu
