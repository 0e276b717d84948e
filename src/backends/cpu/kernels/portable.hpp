// The compiler's own 128-bit vectors: SSE2 on x86, NEON on Arm.
#pragma once

#include "backends/cpu/kernels/dequantize.hpp"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace moiety::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs its own copy

struct Portable {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = std::uint32_t __attribute__((vector_size(16)));

#ifdef __aarch64__
  static constexpr int kTileTokens = 6;
  static Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
#else
  static constexpr int kTileTokens = 2;
  static Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
#endif

  static Quad totals(Floats a, Floats b, Floats c, Floats d) {
    const auto lane = [&](int i) { return Floats{a[i], b[i], c[i], d[i]}; };
    return (lane(0) + lane(2)) + (lane(1) + lane(3));
  }

  static void copy_padded(void* to, const std::byte* from, int bytes) {
    __builtin_memset(to, 0, sizeof(Floats));
    __builtin_memcpy(to, from, bytes);
  }
};

using Floats = Portable::Floats;
using Ints = Portable::Ints;

// Four 16-bit values, each in the high half of a lane.
inline Ints load_high_halves(const std::byte* weights) {
  using Halves = std::uint16_t __attribute__((vector_size(8)));
  return __builtin_convertvector(load_vector<Halves>(weights), Ints) << 16;
}

inline Floats as_floats(Ints bits) { return load_vector<Floats>(&bits); }

struct Bf16Weights : Widened<Portable, 2> {
  static Floats load(const std::byte* weights) { return as_floats(load_high_halves(weights)); }
};

struct F16Weights : Widened<Portable, 2> {
  static Floats load(const std::byte* weights) {
#ifdef __aarch64__
    return vcvt_f32_f16(load_vector<float16x4_t>(weights));
#else
    // Moves the exponent's bias, with no subnormal f32 on the way: those are slow, and may be flushed.
    const Ints bits = load_high_halves(weights);
    const Ints exponent = bits & 0x7C000000;
    const Ints normal = ((bits & 0x7FFF0000) >> 3) + 0x38000000;
    const Floats subnormal = as_floats(normal + 0x00800000) - 0x1p-14F;
    const Floats magnitude =
        exponent == 0 ? subnormal : as_floats(exponent == 0x7C000000 ? normal | 0x7F800000 : normal);
    return as_floats(load_vector<Ints>(&magnitude) | (bits & 0x80000000));
#endif
  }
};

struct Unpack {
  using Isa = Portable;
  using F16 = F16Weights;
  using Bf16 = Bf16Weights;
  using Codes = std::int32_t __attribute__((vector_size(16)));
  using Halves = std::int16_t __attribute__((vector_size(8)));

  // SSE2 cannot shift each lane by its own count, but it can multiply 16-bit lanes.
  using Words = std::uint16_t __attribute__((vector_size(16)));

  static Codes bytes(const std::byte* from) {
    using Bytes = std::uint8_t __attribute__((vector_size(4)));
    using Wider = std::uint16_t __attribute__((vector_size(8)));
    return __builtin_convertvector(__builtin_convertvector(load_vector<Bytes>(from), Wider), Codes);
  }
  static Halves signed_bytes(const std::byte* from) {
    using Bytes = std::int8_t __attribute__((vector_size(4)));
    return __builtin_convertvector(load_vector<Bytes>(from), Halves);
  }
  static Codes nibbles(const std::byte* from) {
    return Codes((Words{} + load_vector<std::uint16_t>(from)) * Words{4096, 0, 256, 0, 16, 0, 1, 0} >> 12);
  }
  static Floats e2m1(const std::byte* from) {
    const Codes codes = nibbles(from);
    const Codes index = codes & 7;
    const Codes magnitude = ((index > 1) & index << 22) + ((index > 0) & 0x3F000000);
    return as_floats(Ints(magnitude) | (Ints(codes) & 8) << 28);
  }
};

}  // namespace
}  // namespace moiety::cpu
