#pragma once

#include <memory>

#include "backends/cuda/params/gpu.hpp"
#include "core/backward.hpp"

namespace moiety::cuda {

std::unique_ptr<Differentiable> make_dense_backward(const DenseProblem& problem, Engine engine);

}  // namespace moiety::cuda
