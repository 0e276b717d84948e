#include "bench/quantized.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "core/weight_reader.hpp"

namespace moiety::bench {
namespace {

constexpr float kNvScale = 64;  // a typical E4M3 scale, which the global scale then takes back

// The codes reach as far as `random_value` does: three times this.
float deviation_of(WeightFormat format) {
  return is_integer(format) ? static_cast<float>(default_zero(format) - 1) / 3 : format == WeightFormat::kFp8 ? 149 : 2;
}

std::uint8_t random_code(WeightFormat format, std::uint64_t index, std::uint64_t seed) {
  const float value = deviation_of(format) * random_value(index, seed);
  if (is_integer(format)) return std::lround(value) + default_zero(format);
  if (format == WeightFormat::kFp8) return to_e4m3(value);
  const float size = std::abs(value);
  return std::lround(size < 2 ? 2 * size : size < 4 ? size + 2 : size / 2 + 4) | (value < 0 ? 8 : 0);
}

// Each expert takes its codes from its own place in one pool, since drawing them all would take minutes.
void fill_codes(const TensorView& codes, WeightFormat format, std::uint64_t seed, Stream stream) {
  const std::int64_t experts = codes.shape[0];
  std::vector<std::uint8_t> pool(codes.elements() / experts + experts);
#pragma omp parallel for
  for (std::int64_t i = 0; i < std::ssize(pool); ++i) {
    pool[i] = random_code(format, 2 * i, seed) | (is_four_bit(format) ? random_code(format, 2 * i + 1, seed) << 4 : 0);
  }
  const Tensor on_device(codes.dtype, codes.device, {std::ssize(pool)});
  copy(on_device, TensorView::contiguous(pool.data(), codes.dtype, {}, {std::ssize(pool)}), stream);
  TensorView overlapping = codes;
  overlapping.data = on_device.view().data;
  overlapping.strides[0] = 1;
  copy(codes, overlapping, stream);
  synchronize(codes.device, stream);
}

void fill_scales(const TensorView& scales, float typical, std::uint64_t seed, Stream stream) {
  const Tensor drawn(scales.dtype, {}, std::span(scales.shape).first(scales.ndim));
  void* data = drawn.view().data;
#pragma omp parallel for
  for (std::int64_t i = 0; i < scales.elements(); ++i) {
    const float value = typical * (1 + random_value(i, seed) / 6);
    if (is_float(scales.dtype)) {
      store_float(data, scales.dtype, i, value);
    } else {
      static_cast<std::uint8_t*>(data)[i] =
          scales.dtype == DType::kF8E4M3 ? to_e4m3(value) : to_bf16(1.5F * value) >> 7;
    }
  }
  copy(scales, drawn, stream);
}

}  // namespace

Projection random_quantized(const Machine& machine, const WeightKind& kind, std::int64_t experts, std::int64_t out,
                            std::int64_t in, std::vector<Tensor>& memory) {
  const auto allocate = [&](DType dtype, std::initializer_list<std::int64_t> shape) {
    return memory.emplace_back(dtype, machine.device(), shape).view();
  };
  const DType code_dtype = kind.format == WeightFormat::kFp8 ? DType::kF8E4M3 : DType::kU8;
  Projection projection{.weight = allocate(code_dtype, {experts, out, stored_columns(kind.format, in)})};
  fill_codes(projection.weight, kind.format, memory.size(), machine.stream());

  Quantization& form = projection.quantization;
  form = {kind.format, kind.dtype, in, kind.group_size_for(in), kind.block_rows};
  form.scales = allocate(kind.scale_dtype, {experts, ceil_div(out, form.block_rows), ceil_div(in, form.group_size)});
  const float typical = 1 / (deviation_of(kind.format) * std::sqrt(static_cast<float>(in)));
  const bool global = kind.scale_dtype == DType::kF8E4M3;
  fill_scales(form.scales, global ? kNvScale : typical, memory.size(), machine.stream());
  if (global) {
    form.global_scale = allocate(DType::kF32, {experts});
    fill_scales(form.global_scale, typical / kNvScale, memory.size(), machine.stream());
  }
  return projection;
}

Tensor random_group_index(const Machine& machine, const Projection& projection, std::uint32_t seed) {
  const std::int64_t experts = projection.weight.shape[0];
  const std::int64_t in = projection.in();
  std::vector<std::int32_t> groups(experts * in);
  for (std::int64_t i = 0; i < std::ssize(groups); ++i) {
    groups[i] = static_cast<std::int32_t>(i % in / projection.quantization.group_size);
  }
  std::mt19937 random(seed);
  for (auto row = groups.begin(); row != groups.end(); row += in) std::shuffle(row, row + in, random);
  Tensor index(DType::kI32, machine.device(), {experts, in});
  copy(index, TensorView::contiguous(groups.data(), DType::kI32, {}, {experts, in}), machine.stream());
  return index;
}

std::vector<float> Machine::multiply_quantized(const Projection& projection, std::int64_t expert,
                                               std::span<const float> vector) const {
  const WeightReader reader(projection);
  std::array<float, 256> unscaled{};
  for (int code = 0; code < std::ssize(unscaled); ++code) {
    unscaled[code] = is_integer(reader.format)             ? static_cast<float>(code - default_zero(reader.format))
                     : reader.format == WeightFormat::kFp8 ? from_e4m3(code)
                                                           : from_e2m1(code);
  }
  std::vector<std::vector<std::int64_t>> groups(projection.quantization.scales.shape[2]);
  for (std::int64_t i = 0; i < projection.in(); ++i) groups[reader.group(expert, i)].push_back(i);
  std::vector<float> product(projection.out());
#pragma omp parallel for if (projection.out() * projection.in() > 1 << 16)
  for (std::int64_t row = 0; row < projection.out(); ++row) {
    double sum = 0;
    for (std::int64_t group = 0; group < std::ssize(groups); ++group) {
      float part = 0;
      for (const std::int64_t i : groups[group]) part += unscaled[reader.code(expert, row, i)] * vector[i];
      sum += part * reader.scale(expert, row, group);
    }
    product[row] = static_cast<float>(sum);
  }
  return product;
}

}  // namespace moiety::bench
