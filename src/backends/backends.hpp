// The built-in back ends, each defined in its own folder.
#pragma once

#include "core/builtin.hpp"

namespace moiety {

/// In a build without nvcc it refuses every problem, and says why.
const BuiltinBackend& cuda_backend();
/// The same, with the portable kernel even on Hopper.
const BuiltinBackend& portable_cuda_backend();
const BuiltinBackend& cpu_backend();
const BuiltinBackend& reference_backend();

/// The tile shapes that MOIETY_CUDA_TILE can force on a back end for this problem; none on the CPU.
std::vector<std::string> cuda_tile_names(const std::string& backend, const Problem& problem);
/// The paths that MOIETY_CUDA_PATH can force; none in a build without nvcc.
std::vector<std::string> cuda_path_names();
/// How many calls the forced paths have taken themselves.
std::int64_t cuda_forced_path_calls();

}  // namespace moiety
