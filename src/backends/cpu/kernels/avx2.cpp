#include "backends/cpu/kernels/avx2.hpp"

#include "backends/cpu/kernels/activate.hpp"
#include "backends/cpu/kernels/avx2_bf16.hpp"
#include "backends/cpu/kernels/avx2_fixed_point.hpp"

namespace moiety::cpu {
namespace {

void multiply_rounded(const QuantizedPanel& panel, const Inputs& inputs, Sums* sums) {
  const auto int4 = panel.zeros.data != nullptr ? multiply_fixed<FixedInt4<true>> : multiply_fixed<FixedInt4<false>>;
  const auto multiply = panel.format == WeightFormat::kInt4  ? int4
                        : panel.format == WeightFormat::kFp4 ? multiply_fixed<FixedFp4>
                                                             : multiply_quantized<Unpack>;
  multiply(panel, inputs, sums);
}

}  // namespace

constinit const Kernels kAvx2Kernels{.f32 = kMultiplier<F32Weights<Avx2>, Unpack>,
                                     .f16 = kMultiplier<F16Weights, Unpack>,
                                     .bf16 = kMultiplier<Bf16Weights, Unpack>,
                                     .fastest_bf16 = {.operand_size = Bf16Weights::kOperandSize,
                                                      .pack = Bf16Weights::pack,
                                                      .multiply = multiply_bf16,
                                                      .expand = expand_bf16,
                                                      .multiply_quantized = multiply_rounded,
                                                      .fixed_point_bytes = FixedOperand::bytes,
                                                      .append_fixed_point = append_fixed_point},
                                     .activate = Activator<Avx2>::activate};

}  // namespace moiety::cpu
