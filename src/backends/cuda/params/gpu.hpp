#pragma once

#include "moiety/backend.hpp"

namespace moiety::cuda {

/// The instructions that the GEMMs run on.
enum class Engine {
  kHopper,    // wgmma and TMA
  kPortable,  // mma.sync and cp.async, from sm_80 on
};

/// The part of a GPU that a layer uses.
struct Gpu {
  Engine engine;
  int sms;
  int shared_bytes;  // for each block
};

Gpu gpu_of(const Problem& problem, Engine engine);

}  // namespace moiety::cuda
