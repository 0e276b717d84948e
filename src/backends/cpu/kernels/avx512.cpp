#include "backends/cpu/kernels/avx512.hpp"

#include "backends/cpu/kernels/activate.hpp"

namespace moiety::cpu {
namespace {

template <class Format>
constexpr Multiplier kExact =
    kMultiplier<Format, Unpack, TableCode<WeightFormat::kInt4>, TableCode<WeightFormat::kFp4>>;

void multiply_rounded(const QuantizedPanel& panel, const Inputs& inputs, Sums* sums) {
  with_rounded_code<Order::kNatural>(panel, [&]<class Code>(Code) { multiply_codes<Code>(panel, inputs, sums); });
}

}  // namespace

constinit const Kernels kAvx512Kernels{
    .f32 = kExact<F32Weights<Avx512>>,
    .f16 = kExact<F16Weights>,
    .bf16 = kExact<Bf16Weights>,
    .fastest_bf16 = {Bf16Pairs::kOperandSize, Bf16Pairs::pack, multiply<Bf16Pairs>, expand_pairs, multiply_rounded},
    .activate = Activator<Avx512>::activate};

}  // namespace moiety::cpu
