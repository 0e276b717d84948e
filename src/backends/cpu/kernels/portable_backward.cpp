#include "backends/cpu/kernels/activate.hpp"
#include "backends/cpu/kernels/portable.hpp"
#include "backends/cpu/kernels/transposed.hpp"

namespace moiety::cpu {

constinit const BackwardKernels kPortableBackward{.f32 = kTransposedF32<Unpack>,
                                                  .differentiate = Activator<Portable>::differentiate};

}  // namespace moiety::cpu
