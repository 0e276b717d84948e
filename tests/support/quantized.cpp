#include "support/quantized.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/text.hpp"
#include "core/weight_reader.hpp"

namespace moiety::test {
namespace {

template <class T>
std::span<T> entries(const TensorView& view) {
  return {static_cast<T*>(view.data), static_cast<std::size_t>(view.elements())};
}

TensorView random_bytes(Tensors& tensors, DType dtype, const Shape& shape, int lowest, int highest) {
  const TensorView view = tensors.dirty(dtype, shape);
  for (std::uint8_t& byte : entries<std::uint8_t>(view)) {
    byte = tensors.pick(lowest, highest);
    if (dtype == DType::kF8E4M3 && (byte & 0x7F) == 0x7F) --byte;  // no NaN
  }
  return view;
}

// From half of `typical` to one and a half times it.
TensorView random_scales(Tensors& tensors, DType dtype, const Shape& shape, float typical) {
  const TensorView view = tensors.dirty(dtype, shape);
  for (std::int64_t i = 0; i < view.elements(); ++i) {
    const float value = typical * static_cast<float>(tensors.pick(500, 1500)) / 1000;
    if (is_float(dtype)) {
      store_float(view.data, dtype, i, value);
    } else {
      entries<std::uint8_t>(view)[i] = dtype == DType::kF8E4M3 ? to_e4m3(value) : std::lround(std::log2(value)) + 127;
    }
  }
  return view;
}

TensorView random_orders(Tensors& tensors, std::int64_t experts, std::int64_t in, std::int64_t group_size) {
  std::vector<std::int64_t> groups;
  for (std::int64_t i = 0; i < experts * in; ++i) {
    groups.push_back(i % in / group_size);
    std::swap(groups.back(), groups[tensors.pick(i - i % in, i)]);
  }
  return tensors.ids({experts, in}, groups);
}

// Of uniformly random codes.
float root_mean_square(WeightFormat format) {
  if (is_integer(format)) return 0.6F * static_cast<float>(default_zero(format));
  return format == WeightFormat::kFp8 ? 100 : 3;
}

}  // namespace

const std::vector<Coding>& all_codings() {
  using enum WeightFormat;
  static const std::vector<Coding> codings{
      {"int4", kInt4, 128, DType::kF16},
      {.name = "int4_zeros", .format = kInt4, .group_size = 32, .zeros = true},
      {.name = "int4_act_order", .format = kInt4, .group_size = 32, .zeros = true, .act_order = true},
      {"int8", kInt8, 96, DType::kF32},
      {"int8_by_sixteens", kInt8, 48, DType::kF32},
      {.name = "int8_row_zeros", .format = kInt8, .zeros = true},
      {.name = "int8_act_order", .format = kInt8, .group_size = 64, .act_order = true},
      {"fp8_tensor", kFp8, 0, DType::kF32, 1 << 20},
      {"fp8_row", kFp8},
      {"fp8_block", kFp8, 128, DType::kF32, 128},
      {"fp8_block_e8m0", kFp8, 128, DType::kF8E8M0, 128},
      {"mxfp4", kFp4, 32, DType::kF8E8M0},
      {.name = "nvfp4", .format = kFp4, .group_size = 16, .scale_dtype = DType::kF8E4M3, .global_scale = true},
  };
  return codings;
}

const Coding& coding_called(const std::string& name) {
  const auto found = std::ranges::find(all_codings(), name, &Coding::name);
  if (found == all_codings().end()) fail(ErrorCode::kInvalidArgument, "there is no coding {}", name);
  return *found;
}

void encode_randomly(Tensors& tensors, Projection& projection, const Coding& coding) {
  if (!projection.weight.defined() || coding.format == WeightFormat::kPlain) return;
  const auto [experts, out, in, unused] = projection.weight.shape;
  Quantization& form = projection.quantization;
  form = {coding.format, projection.weight.dtype, in, coding.group_size > 0 ? coding.group_size : in,
          coding.block_rows};
  const std::int64_t groups = ceil_div(in, form.group_size);
  const DType code_dtype = form.format == WeightFormat::kFp8 ? DType::kF8E4M3 : DType::kU8;
  projection.weight = random_bytes(tensors, code_dtype, {experts, out, stored_columns(form.format, in)}, 0, 255);

  const float typical = 1 / (root_mean_square(form.format) * std::sqrt(static_cast<float>(in)));
  form.scales = random_scales(tensors, coding.scale_dtype, {experts, ceil_div(out, form.block_rows), groups},
                              coding.global_scale ? 64 : typical);
  if (coding.global_scale) form.global_scale = random_scales(tensors, DType::kF32, {experts}, typical / 64);
  const int zero = default_zero(form.format);
  // Those of int4 may be greater than its codes: GPTQ's first version has 16.
  const int spread = form.format == WeightFormat::kInt4 ? zero : zero / 2;
  if (coding.zeros)
    form.zeros = random_bytes(tensors, DType::kU8, {experts, out, groups}, zero - spread, zero + spread + 1);
  if (coding.act_order) form.group_index = random_orders(tensors, experts, in, form.group_size);
}

bool suits_gpu(const std::vector<Coding>& codings) {
  const auto alike = [&](std::size_t gate) {
    const Coding& first = codings[gate % codings.size()];
    const Coding& second = codings[(gate + 1) % codings.size()];
    return first.format == second.format && (first.format != WeightFormat::kFp4 || first.name == second.name);
  };
  const auto too_fine = [](const Coding& coding) { return coding.name != "nvfp4" && coding.group_size % 32 != 0; };
  if (std::ranges::any_of(codings, too_fine)) return false;
  return codings.empty() || (alike(0) && alike(3));
}

void encode_randomly(Tensors& tensors, LayerWeights& weights, const std::vector<Coding>& codings) {
  if (codings.empty()) return;
  std::size_t turn = 0;
  for (Projection* projection : {&weights.routed.gate, &weights.routed.up, &weights.routed.down, &weights.shared.gate,
                                 &weights.shared.up, &weights.shared.down, &weights.latent_in, &weights.latent_out}) {
    encode_randomly(tensors, *projection, codings[turn++ % codings.size()]);
  }
}

TensorView dequantized(Tensors& tensors, const Projection& projection) {
  const WeightReader reader(projection);
  const std::int64_t out = projection.out();
  const std::int64_t in = projection.in();
  const TensorView values = tensors.dirty(DType::kF32, {projection.experts(), out, in});
  for (std::int64_t i = 0; i < values.elements(); ++i) {
    entries<float>(values)[i] = reader.value(i / in / out, i / in % out, i % in);
  }
  return values;
}

}  // namespace moiety::test
