#include "bench/floor.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>
#include <vector>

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
  const std::array<Shape, 6> named{{{"qwen3", 128, 8, 2048, 768},
                                    {"mixtral", 8, 2, 4096, 14336},
                                    {"dsv3", 256, 8, 7168, 256},
                                    {"gpt-oss", 32, 4, 2880, 2880},
                                    {"dsv3-ep8", 32, 8, 7168, 2048},
                                    {"dsv3-ep32", 8, 8, 7168, 2048}}};
  for (const Shape& shape : named) {
    if (shape.name == name) return shape;
  }
  Shape shape{std::string(name)};
  if (!parse_sizes(name, shape)) {
    fail(ErrorCode::kInvalidArgument,
         "shape: expected qwen3, mixtral, dsv3, gpt-oss, dsv3-ep8, dsv3-ep32, or ExKxHxI such as 64x4x1024x512, got "
         "'{}'",
         name);
  }
  if (shape.top_k < 1 || shape.top_k > std::min<std::int64_t>(shape.experts, kMaxTopK) || shape.experts > kMaxExperts ||
      std::min(shape.hidden, shape.width) < 1 || std::max(shape.hidden, shape.width) > kMaxWidth) {
    fail(ErrorCode::kInvalidArgument, "shape '{}': E is 1 to {}, K is 1 to {} and at most E, and H and I are 1 to {}",
         name, kMaxExperts, kMaxTopK, kMaxWidth);
  }
  return shape;
}

double floor_us(const Shape& shape, const WeightKind& kind, const Rates& rates,
                std::span<const std::int32_t> expert_ids, std::span<const std::int32_t> adapter_ids,
                std::span<const AdapterForm> forms) {
  // A row for no adapter, then one for each. A column for each expert, then one for what they share.
  const std::int64_t columns = shape.experts + 1;
  std::vector<char> read((std::ranges::max(adapter_ids) + 2) * columns);
  double bytes = 0;
  const auto read_once = [&](int adapter, std::int64_t column, double size) {
    if (std::exchange(read[(adapter + 1) * columns + column], 1) == 0) bytes += size;
  };
  const double expert_rate = kind.fp8_activations ? rates.fp8_operations_per_us : rates.operations_per_us;
  const double expert_bytes = shape.expert_bytes(kind);
  const std::size_t top_k = expert_ids.size() / adapter_ids.size();
  double multiplying_us = 0;
  for (std::size_t pair = 0; pair < expert_ids.size(); ++pair) {
    const int expert = expert_ids[pair];
    const int adapter = adapter_ids[pair / top_k];
    if (expert < 0) continue;
    read_once(-1, expert, expert_bytes);
    multiplying_us += 2 * shape.expert_values() / expert_rate;
    if (adapter < 0) continue;
    // What the experts share is needed once for a token.
    const AdapterForm form = adapter < std::ssize(forms) ? forms[adapter] : AdapterForm();
    const double shared = form.shared_outer ? 3.0 * static_cast<double>(form.rank * shape.hidden) : 0;
    const double own = shape.factor_values(form.rank) - shared;
    read_once(adapter, expert, own * size_of(kind.dtype));
    read_once(adapter, shape.experts, shared * size_of(kind.dtype));
    multiplying_us += 2 * (own + (pair % top_k == 0 ? shared : 0)) / rates.operations_per_us;
  }
  return std::max(bytes / rates.bytes_per_us, multiplying_us);
}

}  // namespace moiety::bench
