#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backends/cuda/params/gpu.hpp"
#include "moiety/backend.hpp"

namespace moiety::cuda {

std::unique_ptr<Runner> make_runner(const Problem& problem, Engine engine);

/// The values of MOIETY_CUDA_PATH.
std::vector<std::string> path_names();
/// How many calls of this process a path has taken while MOIETY_CUDA_PATH named it.
std::int64_t forced_path_calls();

}  // namespace moiety::cuda
