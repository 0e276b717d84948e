// What an instruction set provides for the backward pass. Like kernels.hpp, and for its reason, it holds only data.
#pragma once

#include "backends/cpu/kernels/kernels.hpp"

namespace moiety::cpu {

/// A block of a matrix has up to so many rows, of so many bytes in the operands' type. It stays in the second cache.
inline constexpr int kStagedRows = 256;
inline constexpr int kStagedRowBytes = 512;
/// With a spare cache line for each strip of the narrowest vectors.
inline constexpr int kStagedBytes = kStagedRows * kStagedRowBytes + 16 * kCacheLine;

/// A block in the form that suits the kernel.
struct Staged {
  std::byte* data;  ///< kStagedBytes, aligned to a cache line
  int rows;
  int columns;
};

/// One token's values in a block's columns. Those past the last column are left meaningless.
struct BlockSums {
  Sums panels[kStagedRowBytes / sizeof(std::uint16_t) / kPanelWidth];
  std::byte spare[kCacheLine];  ///< so that the tokens' sums do not crowd into the same sets
};

/// Memory to prefetch: `count` runs of `bytes`, which are `pitch` apart. It may lie outside any allocation.
struct ByteRows {
  const std::byte* data = nullptr;
  std::int64_t offset = 0;
  std::int64_t pitch = 0;
  int bytes = 0;
  int count = 0;
};

/// Multiplies by a transposed matrix, one block at a time. A block is staged in panels of kPanelWidth rows.
struct TransposedMultiplier {
  /// `rows` point at the block's first column, in the panel that starts at row `first_row` of the block.
  void (*stage)(DType dtype, const std::byte* const* rows, int first_row, const Staged& block);
  /// The block starts at the panel's input `first_column`, a multiple of kPackedDepth. Groups are as in `Multiplier`.
  void (*stage_quantized)(const QuantizedPanel& panel, std::int64_t first_column, int first_row, const Staged& block);
  /// sums[t][n] += column n . operands[t], in an order that depends only on the block's shape. It prefetches `next`.
  void (*multiply)(const Staged& block, const Inputs& inputs, BlockSums* sums, const ByteRows& next);
};

struct BackwardKernels {
  TransposedMultiplier f32;   ///< for operands of that type
  TransposedMultiplier bf16;  ///< likewise; null if no `Multiplier` of this instruction set has such operands
  /// Back through the activation, for `panels` of one pair. On entry `gate`, which may be null, and `up` are its
  /// arguments, and `values` is its gradient. They become the arguments' gradients and the activation itself, all times
  /// `weight`. It returns the product of the activation with its gradient.
  float (*differentiate)(const Activation& activation, float weight, Sums* gate, Sums* up, Sums* values, int panels);
};

extern const BackwardKernels kPortableBackward;
extern const BackwardKernels kAvx2Backward;
extern const BackwardKernels kAvx512Backward;
/// Takes the place of AVX-512's `bf16.multiply`.
extern const decltype(TransposedMultiplier::multiply) kAmxStagedProduct;

}  // namespace moiety::cpu
