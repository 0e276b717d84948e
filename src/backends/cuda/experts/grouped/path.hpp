#pragma once

#include <memory>

#include "backends/cuda/experts/path.hpp"

namespace moiety::cuda {

/// The path that accepts every call: plan, grouped GEMM (kernel.cuh), combine.
std::unique_ptr<Path> make_grouped_path(const PathContext& context);

}  // namespace moiety::cuda
