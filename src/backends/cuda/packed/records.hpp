// Quantised weights as the kernel reads them: a record for each block of 64 weight rows and each slice of K.
//
// A record begins with its codes, in the order of the multiply's register fragments, so that a thread's 16-byte load is
// exactly its own operands. A thread has rows lane / 4 and lane / 4 + 8 of its warp's sixteen: a "row pair". After the
// codes come the scales of the 32 row pairs, for each group in the slice, and then any zero points.
#pragma once

#include <cstdint>

#include "core/numeric.hpp"

namespace moiety::cuda {

enum class Codes {
  kNone,  // plain weights, which have no records
  kInt4,
  kInt8,
  kFp8,
  kFp8Products,  // FP8 that is not decoded, but multiplied by FP8 tokens
  kFp4,
  kNvFp4,  // FP4 whose scales stay in E4M3, one for each 16 inputs
};

inline constexpr int kRecordRows = 64;
inline constexpr int kRecordThreads = 128;
inline constexpr int kRecordScaleBytes = 128;
inline constexpr int kRecordZeroBytes = 64;

MOIETY_HOST_DEVICE constexpr int code_bytes(Codes codes) {
  return codes == Codes::kInt8 || codes == Codes::kFp8 || codes == Codes::kFp8Products ? 4096 : 2048;
}

/// A float code is decoded by moving its bits into a 16-bit float, which leaves it too small by this power of two.
MOIETY_HOST_DEVICE constexpr int exponent_deficit(Codes codes, DType dtype) {
  const int bias = dtype == DType::kBF16 ? 127 : 15;
  return codes == Codes::kFp8 ? bias - 7 : codes == Codes::kFp4 || codes == Codes::kNvFp4 ? bias - 1 : 0;
}

/// Decoded NVFP4 weights are too small by this power of two, since their scales must stay finite in 16 bits.
MOIETY_HOST_DEVICE constexpr int nvfp4_deficit(DType dtype) { return dtype == DType::kBF16 ? 9 : 8; }

struct Records {
  Codes codes;
  const std::uint8_t* data;    // [E, blocks, slices, bytes]
  const float* matrix_scales;  // [E, 2]: what remains to multiply a thread's first and second rows by
  int blocks;
  int slices;  // even
  int bytes;
  int groups;  // in a slice: 1 or 2
  bool has_zeros;
  const std::uint16_t* order;  // for act-order, [E, walked_slices() * 64]: the input at each position
  bool two_orders;             // gate and up differ in it, so each slice is multiplied once for each
  int slices_per_step;         // for the tile shape in use

  MOIETY_HOST_DEVICE int walked_slices() const { return two_orders ? 2 * slices : slices; }
  /// FP8 tokens take half the room.
  MOIETY_HOST_DEVICE int token_slices_per_step() const {
    return slices_per_step / (codes == Codes::kFp8Products ? 2 : 1);
  }
  MOIETY_HOST_DEVICE int scales_offset(int group) const { return code_bytes(codes) + group * kRecordScaleBytes; }
  MOIETY_HOST_DEVICE int zeros_offset(int group) const { return scales_offset(groups) + group * kRecordZeroBytes; }
};

}  // namespace moiety::cuda
