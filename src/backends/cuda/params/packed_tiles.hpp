// Quantised weights as the kernels read them: a packed tile for each m-tile (64 weight rows) and k-tile (64 inputs).
//
// A packed tile begins with its codes, in the order of the MMA's register fragments, so that a thread's 16-byte load is
// exactly its own operands. A thread has rows lane / 4 and lane / 4 + 8 of its warp's sixteen: a "row pair". After the
// codes come the scales of the 32 row pairs, for each quantisation group in the k-tile, and then any zero points.
#pragma once

#include <cstdint>

#include "core/numeric.hpp"

namespace moiety::cuda {

enum class Codes {
  kNone,  // plain weights, which are not packed
  kInt4,
  kCentredInt4,  // zero point 8, one act-order, and one group in a k-tile: it takes the fewest instructions
  kInt8,
  kFp8,
  kFp4,
  kNvFp4,  // FP4 whose scales stay in E4M3, one for each 16 inputs
};

inline constexpr int kPackedTileRows = 64;
inline constexpr int kPackedTileThreads = 128;
inline constexpr int kPackedScaleBytes = 128;
inline constexpr int kPackedZeroBytes = 64;

/// The longest row that can be put in act-order. Its positions are 16-bit, and it must fit in shared memory.
inline constexpr int kMaxActOrderK = 48 << 10;
/// In an act-order, marks a position that is padding and holds zero.
inline constexpr std::uint16_t kNoColumn = 0xFFFF;

MOIETY_HOST_DEVICE constexpr int code_bytes(Codes codes) {
  return codes == Codes::kInt8 || codes == Codes::kFp8 ? 4096 : 2048;
}

MOIETY_HOST_DEVICE constexpr bool is_int4(Codes codes) { return codes == Codes::kInt4 || codes == Codes::kCentredInt4; }
MOIETY_HOST_DEVICE constexpr bool is_integer(Codes codes) { return is_int4(codes) || codes == Codes::kInt8; }

/// A code is dequantised by moving its bits into a 16-bit float, which leaves it too small by this power of two. In
/// bf16 an integer becomes a subnormal number: the first 256 of them are evenly spaced.
MOIETY_HOST_DEVICE constexpr int exponent_deficit(Codes codes, DType dtype) {
  const int bias = dtype == DType::kBF16 ? 127 : 15;
  if (is_integer(codes)) return dtype == DType::kBF16 ? 133 : 0;
  return codes == Codes::kFp8 ? bias - 7 : codes == Codes::kFp4 || codes == Codes::kNvFp4 ? bias - 1 : 0;
}

/// A row pair's second row has the high half of each byte of int4. It is dequantised without a shift, and so comes out
/// this many bits too high.
MOIETY_HOST_DEVICE constexpr int excess_bits(Codes codes, int half) { return is_int4(codes) ? 4 * half : 0; }

/// Two FP4 codes as two bf16 have these bits. A word holds four such pairs, placed to need few shifts.
inline constexpr std::uint32_t kFp4InBf16 = 0x81C081C0;

MOIETY_HOST_DEVICE constexpr std::uint32_t take_fp4_pair(std::uint32_t word, int index) {
  if (index == 3) return (word << 4 & 0x81808180) | (word >> 4 & 0x00400040);
  return (index == 0 ? word : index == 1 ? word << 6 : word >> 6 | word << 26) & kFp4InBf16;
}
MOIETY_HOST_DEVICE constexpr std::uint32_t place_fp4_pair(std::uint32_t pair, int index) {
  if (index == 3) return (pair & 0x81808180) >> 4 | (pair & 0x00400040) << 4;
  return index == 0 ? pair : index == 1 ? pair >> 6 : pair << 6 | pair >> 26;
}

/// Dequantised NVFP4 weights are too small by this power of two, since their scales must stay finite in 16 bits.
MOIETY_HOST_DEVICE constexpr int nvfp4_deficit(DType dtype) { return dtype == DType::kBF16 ? 9 : 8; }

struct PackedTiles {
  Codes codes;
  const std::uint8_t* data;    // [E, m_tiles, k_tiles, bytes]
  const float* matrix_scales;  // [E, 2]: what remains to multiply a thread's first and second rows by
  int m_tiles;
  int k_tiles;  // even
  int bytes;
  int groups;  // quantisation groups in a k-tile: 1 or 2
  bool has_zeros;
  const std::uint16_t* order;      // for act-order, [E, walked_k_tiles() * 64]: the input at each position
  const std::uint16_t* positions;  // for a single matrix, the inverse of `order`
  bool two_orders;                 // gate and up differ in order, so each k-tile is multiplied once for each

  MOIETY_HOST_DEVICE int walked_k_tiles() const { return two_orders ? 2 * k_tiles : k_tiles; }
  MOIETY_HOST_DEVICE int scales_offset(int group) const { return code_bytes(codes) + group * kPackedScaleBytes; }
  MOIETY_HOST_DEVICE int zeros_offset(int group) const { return scales_offset(groups) + group * kPackedZeroBytes; }
};

}  // namespace moiety::cuda
