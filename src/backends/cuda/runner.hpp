#pragma once

#include <memory>

#include "backends/cuda/params/gpu.hpp"
#include "moiety/backend.hpp"

namespace moiety::cuda {

std::unique_ptr<Runner> make_runner(const Problem& problem, Engine engine);

}  // namespace moiety::cuda
