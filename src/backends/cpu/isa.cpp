#include "backends/cpu/isa.hpp"

#include <array>
#include <cstdlib>
#include <string_view>

#include "core/fork.hpp"
#include "core/text.hpp"

#ifdef MOIETY_X86_KERNELS
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace moiety::cpu {
namespace {

#ifdef MOIETY_X86_KERNELS
// The built-in also checks that the system saves the wide registers, but not every compiler's knows F16C or AMX.
bool has_avx2() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512bf16");
}

// Linux saves tile registers only for a process that asks. Old kernels and some sandboxes refuse.
bool obtain_amx() {
  constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return has_avx512() && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (edx & kBf16AndTiles) == kBf16AndTiles && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::array<Isa, 4> detect([[maybe_unused]] bool with_amx) {
  std::array<Isa, 4> sets{{{"portable", &kPortableKernels, &kPortableBackward}, {"avx2"}, {"avx512"}, {"amx"}}};
#ifdef MOIETY_X86_KERNELS
  if (has_avx2()) sets[1] = {sets[1].name, &kAvx2Kernels, &kAvx2Backward};
  if (has_avx512()) sets[2] = {sets[2].name, &kAvx512Kernels, &kAvx512Backward};
  if (with_amx && obtain_amx()) {
    sets[3].kernels = &process_wide([] {
      Kernels amx = kAvx512Kernels;
      amx.fastest_bf16 = kAmxMultiplier;
      return amx;
    });
    sets[3].backward = &process_wide([] {
      BackwardKernels amx = kAvx512Backward;
      amx.bf16.multiply = kAmxStagedProduct;
      return amx;
    });
  }
#endif
  return sets;
}

}  // namespace

std::span<const Isa> instruction_sets() {
  return process_wide([] { return detect(true); });
}

const Isa& chosen_isa(std::span<const Isa> (&with_amx)()) {
  const auto& without_amx = process_wide([] { return detect(false); });
  const std::string_view amx = without_amx.back().name;
  const char* variable = std::getenv(kIsaVariable);
  const std::string_view cap = variable == nullptr || *variable == 0 ? amx : variable;
  const std::span<const Isa> sets = cap == amx ? with_amx() : std::span<const Isa>(without_amx);
  const Isa* widest = &sets.front();
  for (const Isa& isa : sets) {
    if (isa.kernels != nullptr) widest = &isa;
    if (cap == isa.name) return *widest;
  }
  fail(ErrorCode::kInvalidArgument, "{} is '{}', but must be portable, avx2, avx512 or amx", kIsaVariable, cap);
}

bool prefers_one_run() {
#ifdef MOIETY_X86_KERNELS
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

const Multiplier& exact_multiplier(const Kernels& kernels, DType weights) {
  return weights == DType::kBF16 ? kernels.bf16 : weights == DType::kF16 ? kernels.f16 : kernels.f32;
}

const Multiplier& fastest_multiplier(const Kernels& kernels, DType weights) {
  return weights == DType::kBF16 ? kernels.fastest_bf16 : exact_multiplier(kernels, weights);
}

}  // namespace moiety::cpu
