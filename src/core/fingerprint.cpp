#include "core/fingerprint.hpp"

#include "core/agreement.hpp"
#include "core/runtime.hpp"

namespace moiety {

Fingerprint fingerprint_of(const TensorView& values, int threads, Stream stream) {
  Fingerprint sum = 0;
  Fingerprinting work{.values = HashedValues(values), .sum = &sum};
  const KernelLaunch on{values.device, stream, threads};
  if (values.device.kind == DeviceKind::kCpu) {
    host_agreement_kernels().run(work, on);
  } else {
    const Tensor word(DType::kI64, values.device, {1});
    work.sum = static_cast<Fingerprint*>(word.view().data);
    runtime_of(values.device).fill(work.sum, 0, word.bytes(), stream);
    cuda_agreement_kernels().run(work, on);
    copy(TensorView::contiguous(&sum, DType::kI64, {}, {1}), word, stream);
  }
  return mix(mix(sum, work.values.rows()), work.values.columns());
}

Fingerprint fingerprint_of(const Adapter& adapter, int threads, Stream stream) {
  Fingerprint whole = 0;
  for (const Lora& lora : adapter.targets) {
    whole = mix(whole, lora.defined() ? bits_as<std::uint32_t>(lora.scale) : 0);
    if (!lora.defined()) continue;
    for (const TensorView& factor : {lora.a, lora.b}) {
      const bool repeats = factor.strides[0] == 0;
      whole = mix(whole, fingerprint_of(repeats ? factor.slice(0, 0, 1) : factor, threads, stream));
    }
  }
  return whole;
}

}  // namespace moiety
