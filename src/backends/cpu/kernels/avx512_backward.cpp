#include "backends/cpu/kernels/activate.hpp"
#include "backends/cpu/kernels/avx512_transposed.hpp"

namespace moiety::cpu {

constinit const BackwardKernels kAvx512Backward{
    .f32 = kTransposedF32<Unpack, TableCode<WeightFormat::kInt4>, TableCode<WeightFormat::kFp4>>,
    .bf16 = {stage_pairs, stage_quantized_pairs, multiply_staged<Bf16Pairs>},
    .differentiate = Activator<Avx512>::differentiate};

}  // namespace moiety::cpu
