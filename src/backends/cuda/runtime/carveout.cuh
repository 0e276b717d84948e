#pragma once

#include "backends/cuda/runtime/api.hpp"

namespace moiety::cuda {

/// Lets a kernel's blocks run beside blocks that take most of an SM's shared memory: an SM changes its split of L1 and
/// shared memory only when it is empty. Once for a device.
template <class Kernel>
void prefer_max_shared_memory(Kernel* kernel) {
  check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "choose a kernel's share of L1");
}

}  // namespace moiety::cuda
