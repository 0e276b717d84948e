#include "backends/cpu/kernels/portable.hpp"

#include "backends/cpu/kernels/activate.hpp"

namespace moiety::cpu {

constinit const Kernels kPortableKernels{kMultiplier<F32Weights<Portable>, Unpack>, kMultiplier<F16Weights, Unpack>,
                                         kMultiplier<Bf16Weights, Unpack>, kMultiplier<Bf16Weights, Unpack>,
                                         Activator<Portable>::activate};

}  // namespace moiety::cpu
