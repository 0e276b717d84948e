// How the GEMVs of one token are cut among teams. Results do not depend on it.
#pragma once

#include <optional>

#include "backends/cuda/experts/gemv/launches.hpp"
#include "backends/cuda/params/gpu.hpp"

namespace moiety::cuda {

/// It needs the sizes and the weights in `params`, and leaves the handoff unset. All the blocks run at once. It returns
/// nothing if the input is too long for shared memory.
std::optional<GemvLaunch> size_gemv(const ExpertsParams& params, Phase phase, bool names_adapters, const Gpu& gpu);

}  // namespace moiety::cuda
