// What an instruction set provides. The rest of the CPU back end is written once, against this.
//
// The sources in this folder are compiled with wider -m flags. They must not call an inline function or a template
// with external linkage: the linker could keep their copy of it for the whole library. So this header holds only data.
#pragma once

#include <cstddef>
#include <cstdint>

#include "moiety/config.hpp"

namespace moiety::cpu {

inline constexpr int kCacheLine = 64;

/// Kernels produce this many output columns at a time.
inline constexpr int kPanelWidth = 32;

/// One token's values in those columns.
struct alignas(64) Sums {
  float values[kPanelWidth];
};

/// Up to kPanelWidth rows of a matrix, each contiguous, at any alignment. Nothing past a row's `depth` is read.
struct Panel {
  const std::byte* data;
  std::int64_t row_bytes;
  std::int64_t depth;
  int rows;
  bool prefers_one_run = false;  ///< through memory, to four; it changes no bit
};

/// The widest vector, in weights. No vector straddles two groups.
inline constexpr int kGroupMultiple = 16;

/// One matrix's scales or zero points: contiguous rows, with an entry for each group. All up to `end` can be read.
struct GroupRows {
  const std::byte* data;
  const std::byte* end;
  std::int64_t row_bytes;
  std::int64_t entry_bytes;
};

inline constexpr int kPackedDepth = 128;

/// A panel of codes, as `Quantization` describes them. Input k is in group k / group_size.
struct QuantizedPanel {
  WeightFormat format;
  Panel codes;
  std::int64_t first_row;   ///< the panel's, in its matrix
  std::int64_t group_size;  ///< a multiple of kGroupMultiple
  std::int64_t block_rows;
  DType scale_dtype;
  GroupRows scales;
  GroupRows zeros;  ///< optional
  float default_zero;
  float global_scale;
  bool packed;  ///< its codes are [depth / kPackedDepth][kPanelWidth][kPackedDepth], in the bytes that its rows would
                ///< take
};

/// The most tokens of one product.
inline constexpr int kMostTokens = 192;

/// The other side of a product. An operand is a token's values in the form that suits the kernel, aligned to 64 bytes
/// and padded with zeros to a multiple of kPanelWidth.
struct Inputs {
  const std::byte* const* operands;
  int tokens;
  /// Optional: all of them after `Multiplier::interleave`. It saves time and changes no bit. A product then ignores
  /// `operands`, and may read one cache line past the end of these.
  std::byte* interleaved = nullptr;
};

/// Interleaved operands lie in bundles of this many tokens. The last is padded to a power of two.
inline constexpr int kBundleTokens = 16;

/// Multiplies by weights of one type: sums[t].values[n] += row n . operands[t], in an order that depends only on the
/// weights' shape and format. Values past the panel's rows are left meaningless.
struct Multiplier {
  int operand_size;  ///< bytes for each value
  /// Writes kPanelWidth values of an operand.
  void (*pack)(const Sums& values, std::byte* operand);
  void (*multiply)(const Panel& panel, const Inputs& inputs, Sums* sums);
  /// The same for rows as short as an adapter's rank.
  void (*expand)(const Panel& panel, const Inputs& inputs, Sums* sums);
  /// With operands of 16 bits, a group is a multiple of kPanelWidth, or 16 codes of FP4.
  void (*multiply_quantized)(const QuantizedPanel& panel, const Inputs& inputs, Sums* sums);
  /// Null unless the kernels read tokens side by side. It does the values from `begin` to `end`, of operands of
  /// `depth`, for weights of `format`. All three are multiples of kPanelWidth.
  void (*interleave)(WeightFormat format, const Inputs& inputs, std::int64_t begin, std::int64_t end,
                     std::int64_t depth);
  bool reads_packed;  ///< whether multiply_quantized takes packed panels
  /// Null unless four-bit weights are multiplied by integers. Their operands then need so many bytes after their padded
  /// values, which `append_fixed_point` fills once all the values are set.
  std::int64_t (*fixed_point_bytes)(std::int64_t depth);
  void (*append_fixed_point)(std::byte* operand, std::int64_t depth);
  /// Optional: writes each token's values to its cache-aligned place, bypassing the caches. Other threads see them
  /// after this one's next atomic update.
  void (*stream)(const Sums* values, int tokens, float* const* places);
};

struct Kernels {
  Multiplier f32;
  Multiplier f16;
  Multiplier bf16;          ///< its operands are f32, like those of the two above
  Multiplier fastest_bf16;  ///< may round its operands, and dequantised weights, as coarsely as bf16
  /// Replaces `up` by the activation. `gate` may be null.
  void (*activate)(const Activation& activation, const Sums* gate, Sums* up, int tokens);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
/// Takes the place of AVX-512's `fastest_bf16`.
extern const Multiplier kAmxMultiplier;

}  // namespace moiety::cpu
