// The formats of weights that can be timed.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "moiety/config.hpp"

namespace moiety::bench {

struct WeightKind {
  DType dtype = DType::kBF16;  ///< of plain weights, activations and adapters
  WeightFormat format = WeightFormat::kPlain;
  std::int64_t group_size = 0;
  std::int64_t block_rows = 1;
  DType scale_dtype = DType::kBF16;
  bool fp8_activations = false;

  /// One of the names that `--weights` takes. On a GPU, FP8 weights go with FP8 activations.
  static std::optional<WeightKind> called(std::string_view name, DeviceKind device = DeviceKind::kCpu);

  bool quantized() const { return format != WeightFormat::kPlain; }
  /// Integers have groups of 64 where those of 128 do not divide a row, as in gpt-oss.
  std::int64_t group_size_for(std::int64_t in) const;
  /// Of one matrix, with its scales.
  double bytes(std::int64_t out, std::int64_t in) const;
};

}  // namespace moiety::bench
