#include "bench/weight_kind.hpp"

#include <utility>

#include "core/weight_reader.hpp"

namespace moiety::bench {

std::optional<WeightKind> WeightKind::called(std::string_view name, DeviceKind device) {
  using enum DType;
  using enum WeightFormat;
  constexpr std::pair<std::string_view, WeightKind> kKinds[] = {
      {"bf16", {kBF16}},
      {"fp16", {kF16}},
      {"f16", {kF16}},
      {"f32", {kF32}},
      {"fp32", {kF32}},
      {"int4", {kBF16, kInt4, 128}},
      {"int8", {kBF16, kInt8, 128}},
      {"fp8", {kBF16, kFp8, 128, 128, kF32}},
      {"mxfp4", {kBF16, kFp4, 32, 1, kF8E8M0}},
      {"nvfp4", {kBF16, kFp4, 16, 1, kF8E4M3}},
  };
  for (auto [known, kind] : kKinds) {
    kind.fp8_activations = kind.format == kFp8 && device != DeviceKind::kCpu;
    if (known == name) return kind;
  }
  return std::nullopt;
}

std::int64_t WeightKind::group_size_for(std::int64_t in) const {
  return is_integer(format) && in % group_size != 0 ? group_size / 2 : group_size;
}

double WeightKind::bytes(std::int64_t out, std::int64_t in) const {
  if (!quantized()) return static_cast<double>(out * in * size_of(dtype));
  const std::int64_t scales = ceil_div(out, block_rows) * ceil_div(in, group_size_for(in));
  return static_cast<double>(out * stored_columns(format, in) + scales * size_of(scale_dtype));
}

}  // namespace moiety::bench
