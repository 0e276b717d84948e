// Integer rounding and float conversions, for host and device code.
#pragma once

#include <cstdint>
#include <cstring>

#include "moiety/tensor.hpp"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define MOIETY_HOST_DEVICE __host__ __device__
#else
#define MOIETY_HOST_DEVICE
#endif

namespace moiety {

template <class A, class B>
MOIETY_HOST_DEVICE constexpr A ceil_div(A value, B divisor) {
  return (value + static_cast<A>(divisor) - 1) / static_cast<A>(divisor);
}
template <class A, class B>
MOIETY_HOST_DEVICE constexpr A round_up(A value, B multiple) {
  return ceil_div(value, multiple) * static_cast<A>(multiple);
}

template <class To, class From>
MOIETY_HOST_DEVICE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

MOIETY_HOST_DEVICE inline float from_bf16(std::uint16_t bits) { return bits_as<float>(std::uint32_t{bits} << 16); }

MOIETY_HOST_DEVICE inline std::uint16_t to_bf16(float value) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  const auto bits = bits_as<std::uint32_t>(value);
  const bool nan = (bits & 0x7FFFFFFF) > 0x7F800000;
  return nan ? 0x7FFF : static_cast<std::uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
#endif
}

MOIETY_HOST_DEVICE inline float from_f16(std::uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  const std::uint32_t sign = (bits & 0x8000U) << 16;
  const std::uint32_t rest = bits & 0x7FFFU;
  const std::uint32_t magnitude = rest >= 0x7C00  ? rest << 13 | 0x7F800000
                                  : rest >= 0x400 ? (rest << 13) + 0x38000000
                                                  : bits_as<std::uint32_t>(static_cast<float>(rest) * 0x1p-24F);
  return bits_as<float>(sign | magnitude);
#endif
}

MOIETY_HOST_DEVICE inline std::uint16_t to_f16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  const auto bits = bits_as<std::uint32_t>(value);
  const std::uint32_t sign = bits >> 16 & 0x8000;
  const std::uint32_t rest = bits & 0x7FFFFFFF;
  if (rest > 0x7F800000) return 0x7FFF;
  if (rest >= 0x47800000) return sign | 0x7C00;
  // Adding 0.5 leaves a subnormal's rounded mantissa in the low bits.
  if (rest < 0x38800000) return sign | (bits_as<std::uint32_t>(bits_as<float>(rest) + 0.5F) - 0x3F000000);
  return sign | (rest - 0x38000000 + 0xFFF + (rest >> 13 & 1)) >> 13;
#endif
}

MOIETY_HOST_DEVICE inline float from_e4m3(std::uint8_t bits) {
  if ((bits & 0x7F) == 0x7F) return bits_as<float>(std::uint32_t{0x7FC00000});
  // In an f16's fields, it is the same number but for the exponent's bias.
  return from_f16(static_cast<std::uint16_t>((bits & 0x80) << 8 | (bits & 0x7F) << 7)) * 256;
}

/// Rounds to nearest, ties to even. What is too large, infinity included, becomes the greatest value, 448.
MOIETY_HOST_DEVICE inline std::uint8_t to_e4m3(float value) {
  const auto bits = bits_as<std::uint32_t>(value);
  const std::uint32_t sign = bits >> 24 & 0x80;
  const std::uint32_t rest = bits & 0x7FFFFFFF;
  if (rest > 0x7F800000) return 0x7F;
  if (rest >= 0x43E00000) return sign | 0x7E;
  // Adding 2^14 leaves a subnormal's rounded mantissa in the low bits.
  if (rest < 0x3C800000) return sign | (bits_as<std::uint32_t>(bits_as<float>(rest) + 0x1p14F) - 0x46800000);
  return sign | (rest - 0x3C000000 + 0x7FFFF + (rest >> 20 & 1)) >> 20;
}

/// 2^(bits - 127), or NaN for 255.
MOIETY_HOST_DEVICE inline float from_e8m0(std::uint8_t bits) {
  return bits_as<float>(std::uint32_t{bits} << 23 | (bits == 0 || bits == 0xFF ? 0x400000U : 0U));
}

/// The low four bits: a sign, and 0, 0.5, 1, 1.5, 2, 3, 4 or 6.
MOIETY_HOST_DEVICE inline float from_e2m1(std::uint8_t bits) {
  const float magnitude = static_cast<float>(0xC8643210U >> 4 * (bits & 7) & 15) * 0.5F;
  return (bits & 8) != 0 ? -magnitude : magnitude;
}

/// Whether `value` stays finite when it is rounded to `dtype`.
MOIETY_HOST_DEVICE inline bool is_finite_as(DType dtype, float value) {
  const std::uint32_t overflow = dtype == DType::kF16 ? 0x477FF000 : dtype == DType::kBF16 ? 0x7F7F8000 : 0x7F800000;
  return (bits_as<std::uint32_t>(value) & 0x7FFFFFFF) < overflow;
}

MOIETY_HOST_DEVICE inline float load_float(const void* data, DType dtype, std::int64_t index) {
  if (dtype == DType::kF32) return static_cast<const float*>(data)[index];
  const std::uint16_t bits = static_cast<const std::uint16_t*>(data)[index];
  return dtype == DType::kBF16 ? from_bf16(bits) : from_f16(bits);
}

/// As `load_float`, for the 8-bit floats too.
MOIETY_HOST_DEVICE inline float load_scale(const void* data, DType dtype, std::int64_t index) {
  if (dtype == DType::kF8E4M3) return from_e4m3(static_cast<const std::uint8_t*>(data)[index]);
  if (dtype == DType::kF8E8M0) return from_e8m0(static_cast<const std::uint8_t*>(data)[index]);
  return load_float(data, dtype, index);
}

MOIETY_HOST_DEVICE inline void store_float(void* data, DType dtype, std::int64_t index, float value) {
  if (dtype == DType::kF32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<std::uint16_t*>(data)[index] = dtype == DType::kBF16 ? to_bf16(value) : to_f16(value);
  }
}

}  // namespace moiety
