#pragma once

#include <memory>

#include "backends/cuda/experts/path.hpp"

namespace moiety::cuda {

/// The path for a batch of one token (launches.hpp). It is null where it could accept no call of this problem.
std::unique_ptr<Path> make_gemv_path(const PathContext& context);

}  // namespace moiety::cuda
