// From a packed tile to one thread's MMA operands: the dequantisation of each format.
#pragma once

#include <type_traits>

#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/params/packed_tiles.hpp"

namespace moiety::cuda {

/// For each sixteen inputs of a k-tile, four registers of two values. Odd registers are the row pair's second row's.
using WeightFragments = std::uint32_t[4][4];

/// Calls `use` with the codes as a constant.
template <class Use>
__device__ __forceinline__ void with_codes(Codes codes, Use use) {
  switch (codes) {
    case Codes::kInt4:
      return use(std::integral_constant<Codes, Codes::kInt4>());
    case Codes::kCentredInt4:
      return use(std::integral_constant<Codes, Codes::kCentredInt4>());
    case Codes::kInt8:
      return use(std::integral_constant<Codes, Codes::kInt8>());
    case Codes::kFp8:
      return use(std::integral_constant<Codes, Codes::kFp8>());
    case Codes::kFp4:
      return use(std::integral_constant<Codes, Codes::kFp4>());
    default:
      return use(std::integral_constant<Codes, Codes::kNvFp4>());
  }
}

template <DType Type, Codes Kind>
class Dequantizer {
 public:
  __device__ __forceinline__ Dequantizer(const PackedTiles& packed, int warp)
      : has_zeros_(packed.has_zeros),
        thread_offset_((warp % 4 * kWarpSize + lane_index()) * 16),
        scale_offset_(code_bytes(Kind) + (warp % 4 * 8 + lane_index() / 4) * (Kind == Codes::kNvFp4 ? 8 : 4)),
        zero_offset_(packed.zeros_offset(0) + (warp % 4 * 8 + lane_index() / 4) * 2),
        last_group_(kCentred ? 0 : packed.groups - 1) {}

  __device__ __forceinline__ static int packed_bytes(const PackedTiles& packed) {
    return kCentred ? code_bytes(Kind) + kPackedScaleBytes : packed.bytes;
  }

  /// `packed_tile` is in shared memory. A row whose half of `rows_kept` is clear comes out as zeros.
  __device__ __forceinline__ void dequantize(const std::uint8_t* packed_tile, std::uint32_t rows_kept,
                                             WeightFragments& out) const {
    constexpr int kLoads = code_bytes(Kind) / (kPackedTileThreads * 16);
    constexpr int kWordPairs = 4 / kLoads;
    uint4 loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      loaded[i] = *reinterpret_cast<const uint4*>(packed_tile + i * kPackedTileThreads * 16 + thread_offset_);
    }
    const auto* words = reinterpret_cast<const std::uint32_t*>(loaded);
    Two scales[4];
    load_scales(packed_tile, rows_kept, scales);
    const Two zeros[2] = {load_zeros(packed_tile, 0), load_zeros(packed_tile, last_group_)};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const Two codes = unpacked(words[i / kWordPairs], i % kWordPairs);
      const Two scale = of_row(scales[i / 4], i % 2);
      Two values;
      if constexpr (kCentred && kIsBf16) {
        // The zero point is a power of two, so its product with the scale is exact.
        values = __hfma2(codes, scale, of_row(__hmul2_rn(scales[0], two(kMiddle | 0x8000 * kBothHalves)), i % 2));
      } else if constexpr (is_integer(Kind)) {
        values = __hmul2_rn(__hsub2_rn(codes, of_row(zeros[i / 8], i % 2)), scale);
      } else {
        values = __hmul2_rn(codes, scale);
      }
      out[i / 4][i % 4] = reinterpret_cast<std::uint32_t&>(values);
    }
  }

 private:
  static constexpr bool kCentred = Kind == Codes::kCentredInt4;
  static constexpr bool kIsBf16 = Type == DType::kBF16;
  using Two = std::conditional_t<kIsBf16, __nv_bfloat162, __half2>;
  static constexpr int kMantissaBits = kIsBf16 ? 7 : 10;
  static constexpr int kExponentBias = kIsBf16 ? 127 : 15;
  static constexpr std::uint32_t kBothHalves = 0x00010001;

  static constexpr std::uint32_t power_of_two(int exponent) {
    return ((exponent + kExponentBias) << kMantissaBits) * kBothHalves;
  }
  /// A code in this float is 1024 + code in f16, or a subnormal in bf16. The zero point has the same offset.
  static constexpr std::uint32_t kCounting = kIsBf16 ? 0 : power_of_two(kMantissaBits);
  /// A row pair's zero points, where the packed tile has none.
  static constexpr std::uint32_t kMiddle = is_int4(Kind) ? 0x00800008 : 0x00800080;

  __device__ __forceinline__ static Two two(std::uint32_t bits) { return reinterpret_cast<Two&>(bits); }
  __device__ __forceinline__ static Two of_row(Two pair, int row) {
    return row == 0 ? Two(pair.x, pair.x) : Two(pair.y, pair.y);
  }
  /// (bits & mask) | other, in the one instruction that the compiler does not find with two constants.
  __device__ __forceinline__ static std::uint32_t masked_into(std::uint32_t bits, std::uint32_t mask,
                                                              std::uint32_t other) {
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(bits) : "r"(bits), "r"(mask), "r"(other));
    return bits;
  }

  /// Small floats at the top of each half, with their sign kept and the rest moved down to fit the exponent.
  template <int Bits, int ExponentBits>
  __device__ __forceinline__ static Two widened(std::uint32_t bits) {
    constexpr int kShift = 15 - kMantissaBits - ExponentBits;
    constexpr std::uint32_t kRest = (((1U << (Bits - 1)) - 1) << (16 - Bits) >> kShift) * kBothHalves;
    return two(masked_into(bits, 0x8000 * kBothHalves, bits >> kShift & kRest));
  }

  /// Pair `index` of a word's codes.
  __device__ __forceinline__ static Two unpacked(std::uint32_t word, int index) {
    if constexpr (is_int4(Kind)) {
      return two(masked_into(word >> index / 2 * 8, (index % 2 == 0 ? 0x0F : 0xF0) * kBothHalves, kCounting));
    } else if constexpr (Kind == Codes::kInt8) {
      return two(__byte_perm(word, kCounting, index == 0 ? 0x5250 : 0x5351));
    } else if constexpr (Kind == Codes::kFp8) {
      return widened<8, 4>(word << (8 - index * 8));
    } else if constexpr (kIsBf16) {
      return two(take_fp4_pair(word, index));
    } else {
      return widened<4, 2>(word << (12 - index * 4));
    }
  }

  __device__ __forceinline__ Two load_zeros(const std::uint8_t* packed_tile, int group) const {
    if (!is_integer(Kind) || kCentred || !has_zeros_) return two(kMiddle | kCounting);
    const std::uint8_t* pair = packed_tile + zero_offset_ + group * kPackedZeroBytes;
    const Two zeros = two(__byte_perm(*reinterpret_cast<const std::uint16_t*>(pair), kCounting, 0x5150));
    if constexpr (!is_int4(Kind)) return zeros;
    // The second row's zero point is multiplied by 16 here (see excess_bits), since it may fill its byte.
    return __hfma2(zeros, Two(1.0F, 16.0F), Two(0.0F, kIsBf16 ? 0.0F : -15 * 1024.0F));
  }

  /// The row pair's scales for each sixteen inputs.
  __device__ __forceinline__ void load_scales(const std::uint8_t* packed_tile, std::uint32_t rows_kept,
                                              Two (&scales)[4]) const {
    const std::uint8_t* first = packed_tile + scale_offset_;
    if constexpr (Kind == Codes::kNvFp4) {
      constexpr int kGain = exponent_deficit(Codes::kFp8, Type) + exponent_deficit(Kind, Type) - nvfp4_deficit(Type);
      constexpr int kSteps = kGain > kExponentBias ? 2 : 1;
      const uint2 words = *reinterpret_cast<const uint2*>(first);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scales[i] = widened<8, 4>((i < 2 ? words.x : words.y) << (i % 2 == 0 ? 8 : 0));
        scales[i] = __hmul2_rn(scales[i], two(power_of_two(kGain / kSteps)));
        if constexpr (kSteps == 2) scales[i] = __hmul2_rn(scales[i], two(power_of_two(kGain - kGain / 2)));
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // Only integers come in act-order.
        const auto pair = *reinterpret_cast<const std::uint32_t*>(first + i / 2 * last_group_ * kPackedScaleBytes);
        scales[i] = two(is_integer(Kind) && !kCentred ? pair & rows_kept : pair);
      }
    }
  }

  const bool has_zeros_;
  const int thread_offset_;
  const int scale_offset_;
  const int zero_offset_;
  const int last_group_;
};

}  // namespace moiety::cuda
