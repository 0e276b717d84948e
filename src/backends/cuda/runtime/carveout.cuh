#pragma once

#include "backends/cuda/runtime/api.hpp"

namespace moiety::cuda {

/// Asks for a percentage of the most shared memory that an SM can have, and leaves the rest to L1. Once for a device.
template <class Kernel>
void prefer_shared_memory(Kernel* kernel, int percent) {
  check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), cudaFuncAttributePreferredSharedMemoryCarveout,
                             percent),
        "choose a kernel's share of L1");
}

/// Lets a kernel's blocks run beside blocks that take most of an SM's shared memory: an SM changes its split of L1 and
/// shared memory only when it is empty.
template <class Kernel>
void prefer_max_shared_memory(Kernel* kernel) {
  prefer_shared_memory(kernel, cudaSharedmemCarveoutMaxShared);
}

}  // namespace moiety::cuda
