#include "bench/floor.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>
#include <utility>

#include "core/text.hpp"
#include "moiety/config.hpp"

namespace moiety::bench {
namespace {

constexpr std::int64_t kMaxWidth = 1 << 20;

bool parse_sizes(std::string_view rest, Shape& shape) {
  for (std::int64_t* size : {&shape.experts, &shape.top_k, &shape.hidden, &shape.width}) {
    if (size != &shape.experts) {
      if (!rest.starts_with('x')) return false;
      rest.remove_prefix(1);
    }
    const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), *size);
    if (error != std::errc{}) return false;
    rest.remove_prefix(end - rest.data());
  }
  return rest.empty();
}

}  // namespace

Shape Shape::parse(std::string_view name) {
  const std::array<Shape, 4> standard{{{"qwen3", 128, 8, 2048, 768},
                                       {"mixtral", 8, 2, 4096, 14336},
                                       {"dsv3", 256, 8, 7168, 256},
                                       {"gpt-oss", 32, 4, 2880, 2880}}};
  for (const Shape& shape : standard) {
    if (shape.name == name) return shape;
  }
  Shape shape{std::string(name)};
  if (!parse_sizes(name, shape)) {
    fail(ErrorCode::kInvalidArgument,
         "shape: expected qwen3, mixtral, dsv3, gpt-oss, or ExKxHxI such as 64x4x1024x512, got '{}'", name);
  }
  if (shape.top_k < 1 || shape.top_k > std::min<std::int64_t>(shape.experts, kMaxTopK) || shape.experts > kMaxExperts ||
      std::min(shape.hidden, shape.width) < 1 || std::max(shape.hidden, shape.width) > kMaxWidth) {
    fail(ErrorCode::kInvalidArgument, "shape '{}': E is 1 to {}, K is 1 to {} and at most E, and H and I are 1 to {}",
         name, kMaxExperts, kMaxTopK, kMaxWidth);
  }
  return shape;
}

double floor_us(const Shape& shape, const WeightKind& kind, const Rates& rates,
                std::span<const std::int32_t> expert_ids, std::span<const std::int32_t> adapter_ids) {
  std::set<int> experts;
  std::set<std::pair<int, int>> factors;
  const double expert_rate = kind.fp8_activations ? rates.fp8_operations_per_us : rates.operations_per_us;
  double multiplying_us = 0;
  for (std::size_t pair = 0; pair < expert_ids.size(); ++pair) {
    experts.insert(expert_ids[pair]);
    multiplying_us += 2 * shape.expert_values() / expert_rate;
    if (const int adapter = adapter_ids[pair / shape.top_k]; adapter >= 0) {
      factors.emplace(expert_ids[pair], adapter);
      multiplying_us += 2 * shape.factor_values() / rates.operations_per_us;
    }
  }
  const double bytes =
      experts.size() * shape.expert_bytes(kind) + factors.size() * shape.factor_values() * size_of(kind.dtype);
  return std::max(bytes / rates.bytes_per_us, multiplying_us);
}

}  // namespace moiety::bench
