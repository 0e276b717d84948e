// The shapes that are timed, and the least time that the hardware needs for them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "bench/weight_kind.hpp"

namespace moiety::bench {

/// The usual rank of an adapter, on gate, up and down.
inline constexpr std::int64_t kRank = 16;

struct AdapterForm {
  std::int64_t rank = kRank;
  bool shared_outer = false;  ///< gate's and up's A, and down's B, serve all experts

  bool operator==(const AdapterForm&) const = default;
};

struct Shape {
  std::string name;
  std::int64_t experts = 0;
  std::int64_t top_k = 0;
  std::int64_t hidden = 0;
  std::int64_t width = 0;

  /// A name from a suite, or ExKxHxI.
  static Shape parse(std::string_view name);

  double expert_values() const { return 3.0 * static_cast<double>(hidden * width); }
  double expert_bytes(const WeightKind& kind) const {
    return 2 * kind.bytes(width, hidden) + kind.bytes(hidden, width);
  }
  /// One adapter's factors for one expert.
  double factor_values(std::int64_t rank = kRank) const { return 3.0 * static_cast<double>(rank * (hidden + width)); }
};

struct Rates {
  double bytes_per_us = 0;
  double operations_per_us = 0;
  std::string matrix_source;         ///< what gave `operations_per_us`
  double fp8_operations_per_us = 0;  ///< only with FP8 activations; adapters never run at this rate
  std::string fp8_source;
};

/// The longer of two times: to read the experts and factors that the batch hits, and to multiply by them.
/// `expert_ids` is [T, k], and `adapter_ids` is [T], with -1 for none. Adapters beyond `forms` have the usual one.
double floor_us(const Shape& shape, const WeightKind& kind, const Rates& rates,
                std::span<const std::int32_t> expert_ids, std::span<const std::int32_t> adapter_ids,
                std::span<const AdapterForm> forms = {});

}  // namespace moiety::bench
