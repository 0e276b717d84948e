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

// It also zeroes every register.
inline void configure(const Shapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes)); }

inline void release() { asm volatile("tilerelease"); }

template <int kRegister>
[[gnu::always_inline]] inline void load(const void* from, std::int64_t stride) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kRegister) : "memory");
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
