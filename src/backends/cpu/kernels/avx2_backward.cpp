#include "backends/cpu/kernels/activate.hpp"
#include "backends/cpu/kernels/avx2.hpp"
#include "backends/cpu/kernels/transposed.hpp"

namespace moiety::cpu {

constinit const BackwardKernels kAvx2Backward{.f32 = kTransposedF32<Unpack>,
                                              .differentiate = Activator<Avx2>::differentiate};

}  // namespace moiety::cpu
