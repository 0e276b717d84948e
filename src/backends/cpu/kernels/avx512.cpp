#include "backends/cpu/kernels/avx512.hpp"

#include "backends/cpu/kernels/activate.hpp"
#include "backends/cpu/kernels/avx512_four_bit.hpp"

namespace moiety::cpu {
namespace {

template <class Format>
constexpr Multiplier kExact =
    kMultiplier<Format, Unpack, TableCode<WeightFormat::kInt4>, TableCode<WeightFormat::kFp4>>;

void multiply_rounded(const QuantizedPanel& panel, const Inputs& inputs, Sums* sums) {
  if (panel.format == WeightFormat::kInt4 && panel.zeros.data == nullptr) {
    return multiply_four_bit<SymmetricTable>(panel, inputs, sums);
  }
  with_rounded_code<Order::kNatural>(panel, [&]<class Code>(Code) {
    if constexpr (Code::kBits == 4 && Code::kGroups == 1) {
      multiply_four_bit<Code>(panel, inputs, sums);
    } else {
      multiply_codes<Code>(panel, inputs, sums);
    }
  });
}

}  // namespace

constinit const Kernels kAvx512Kernels{
    .f32 = kExact<F32Weights<Avx512>>,
    .f16 = kExact<F16Weights>,
    .bf16 = kExact<Bf16Weights>,
    .fastest_bf16 = {Bf16Pairs::kOperandSize, Bf16Pairs::pack, multiply<Bf16Pairs>, expand_pairs, multiply_rounded},
    .activate = Activator<Avx512>::activate};

}  // namespace moiety::cpu
