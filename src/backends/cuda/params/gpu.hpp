#pragma once

namespace moiety::cuda {

enum class Engine {
  kHopper,    // wgmma and TMA
  kPortable,  // mma.sync and cp.async, from sm_80 on
};

/// What of a GPU a layer uses.
struct Gpu {
  Engine engine;
  int sms;
  int shared_bytes;  // for each block
};

}  // namespace moiety::cuda
