#include "backends/cpu/isa.hpp"

#include <array>
#include <cstdlib>
#include <string_view>

#include "core/text.hpp"

#ifdef MOIETY_X86_KERNELS
#include <cpuid.h>
#endif

namespace moiety::cpu {
namespace {

std::array<Isa, 3> detect() {
  const Kernels* avx2 = nullptr;
  const Kernels* avx512 = nullptr;
#ifdef MOIETY_X86_KERNELS
  // The built-in also checks that the system saves the wide registers, but not every compiler's knows F16C.
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c) avx2 = &kAvx2Kernels;
  if (avx2 != nullptr && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bf16")) {
    avx512 = &kAvx512Kernels;
  }
#endif
  return {{{"portable", &kPortableKernels}, {"avx2", avx2}, {"avx512", avx512}}};
}

}  // namespace

std::span<const Isa> instruction_sets() {
  static const auto sets = detect();
  return sets;
}

const Isa& chosen_isa() {
  const char* variable = std::getenv(kIsaVariable);
  const std::string_view cap = variable == nullptr || *variable == 0 ? instruction_sets().back().name : variable;
  const Isa* widest = &instruction_sets().front();
  for (const Isa& isa : instruction_sets()) {
    if (isa.kernels != nullptr) widest = &isa;
    if (cap == isa.name) return *widest;
  }
  fail(ErrorCode::kInvalidArgument, "{} is '{}', but must be portable, avx2 or avx512", kIsaVariable, cap);
}

const Multiplier& exact_multiplier(const Kernels& kernels, DType weights) {
  return weights == DType::kBF16 ? kernels.bf16 : weights == DType::kF16 ? kernels.f16 : kernels.f32;
}

const Multiplier& fastest_multiplier(const Kernels& kernels, DType weights) {
  return weights == DType::kBF16 ? kernels.fastest_bf16 : exact_multiplier(kernels, weights);
}

}  // namespace moiety::cpu
