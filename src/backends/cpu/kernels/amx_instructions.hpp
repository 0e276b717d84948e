// AMX's instructions. Compilers' own intrinsics do not tell the optimiser that they read or write memory.
#pragma once

#include <cstdint>

namespace moiety::cpu::amx {
namespace {  // NOLINT(google-build-namespaces): see kernels.hpp

struct alignas(64) Shapes {
  std::uint8_t palette = 1;
  std::uint8_t reserved[15] = {};
  std::uint16_t row_bytes[16] = {};
  std::uint8_t rows[16] = {};
};

// Configuring is slow, and other libraries do it too, so the registers themselves are asked what shapes they have.
inline void configure(const Shapes& shapes) {
  Shapes current;
  asm volatile("sttilecfg %0" : "=m"(current));
  if (__builtin_memcmp(&current, &shapes, sizeof(shapes)) != 0) asm volatile("ldtilecfg %0" : : "m"(shapes));
}

template <int kRegister>
[[gnu::always_inline]] inline void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kRegister));
}

template <int kRegister>
[[gnu::always_inline]] inline void load(const void* from, std::int64_t stride) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kRegister) : "memory");
}

// For data that is not needed again soon, and should not push other data out of L1.
template <int kRegister>
[[gnu::always_inline]] inline void load_once(const void* from, std::int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kRegister) : "memory");
}

template <int kRegister>
[[gnu::always_inline]] inline void store(void* to, std::int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(stride), "i"(kRegister) : "memory");
}

// sums[m][n] += left[m][2k] * right[k][n][0] + left[m][2k + 1] * right[k][n][1], for every k
template <int kSums, int kLeft, int kRight>
[[gnu::always_inline]] inline void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

}  // namespace
}  // namespace moiety::cpu::amx
