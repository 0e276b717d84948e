#include "backends/cpu/quantized_weights.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "backends/cpu/weights.hpp"
#include "core/threads.hpp"
#include "core/weight_reader.hpp"

namespace moiety::cpu {
namespace {

// Vectors of scales run on into later rows, so those must lie later in memory.
bool is_readable(const TensorView& view) {
  return has_contiguous_rows(view) && view.strides[0] >= 0 && view.strides[1] >= 0;
}

GroupRows group_rows(const TensorView& view, std::int64_t expert) {
  if (!view.defined()) return {};
  const Matrix rows = matrix_of(view, expert);
  const std::int64_t size = size_of(view.dtype);
  return {rows.data, rows.data + (rows.rows - 1) * rows.row_bytes + rows.depth * size, rows.row_bytes, size};
}

// No step of a kernel may straddle the end of a whole row's group.
std::int64_t group_size_of(const Quantization& form) {
  return form.group_size < form.in ? form.group_size : round_up(form.in, kPanelWidth);
}

void reorder_row(const std::uint8_t* from, std::int64_t stride, std::span<const std::int32_t> order, bool four_bit,
                 std::uint8_t* to) {
  if (!four_bit) {
    for (const std::int32_t input : order) *to++ = from[input * stride];
    return;
  }
  const auto code = [&](std::int32_t input) { return from[(input >> 1) * stride] >> 4 * (input & 1) & 15; };
  for (std::size_t column = 0; column + 1 < order.size(); column += 2) {
    *to++ = code(order[column]) | code(order[column + 1]) << 4;
  }
  if (order.size() % 2 != 0) *to = code(order.back());
}

}  // namespace

bool needs_f32_operands(const Projection& projection) {
  if (!projection.quantized()) return false;
  const std::int64_t group_size = group_size_of(projection.quantization);
  const bool nvfp4 = projection.quantization.format == WeightFormat::kFp4 && group_size == kGroupMultiple;
  return group_size % kPanelWidth != 0 && !nvfp4;
}

bool needs_fixed_point(const Multiplier& multiplier, WeightFormat format) {
  return multiplier.append_fixed_point != nullptr && is_four_bit(format);
}

void QuantizedWeights::Part::allocate() {
  copy = Tensor(source.dtype, source.device, std::span(source.shape).first(source.ndim));
}

void QuantizedWeights::Part::refresh() const {
  if (copy.view().defined()) moiety::copy(copy, source);
}

QuantizedWeights::QuantizedWeights(const Projection& projection, int threads)
    : source_(projection),
      codes_{projection.weight},
      scales_{projection.quantization.scales},
      zeros_{projection.quantization.zeros},
      global_scale_{projection.quantization.global_scale} {
  if (source_.quantization.group_index.defined()) order_ = Tensor(DType::kI32, {}, {source_.experts(), source_.in()});
  if (reorders() || !has_contiguous_rows(codes_.source)) codes_.allocate();
  for (Part* part : {&scales_, &zeros_}) {
    if (part->source.defined() && !is_readable(part->source)) part->allocate();
  }
  refresh(threads);
}

QuantizedPanel QuantizedWeights::panel(std::int64_t expert, std::int64_t first_row) const {
  const Quantization& form = source_.quantization;
  const TensorView& global_scale = global_scale_.view();
  Matrix codes = matrix_of(codes_.view(), expert);
  codes.depth = form.in;
  return {.format = form.format,
          .codes = codes.panel(first_row),
          .first_row = first_row,
          .group_size = group_size_of(form),
          .block_rows = form.block_rows,
          .scale_dtype = form.scales.dtype,
          .scales = group_rows(scales_.view(), expert),
          .zeros = group_rows(zeros_.view(), expert),
          .default_zero = static_cast<float>(default_zero(form.format)),
          .global_scale = global_scale.defined() ? WeightReader::Array(global_scale).at<float>(expert) : 1,
          .packed = packed_};
}

std::size_t QuantizedWeights::copied_bytes() const {
  return codes_.copy.bytes() + scales_.copy.bytes() + zeros_.copy.bytes() + global_scale_.copy.bytes() + order_.bytes();
}

void QuantizedWeights::refresh(int threads) {
  if (detached_) return;
  if (reorders()) {
    sort_inputs(threads);
  } else {
    codes_.refresh();
  }
  scales_.refresh();
  zeros_.refresh();
}

void QuantizedWeights::detach(bool pack, int threads) {
  if (pack && packable() && !packed_) pack_codes(threads);
  for (Part* part : {&codes_, &scales_, &zeros_, &global_scale_}) {
    if (!part->source.defined() || part->copy.view().defined()) continue;
    part->allocate();
    part->refresh();
  }
  detached_ = true;
}

void QuantizedWeights::pack_codes(int threads) {
  const TensorView& from = codes_.view();
  Tensor packed(from.dtype, from.device, std::span(from.shape).first(from.ndim));
  const std::int64_t panels = source_.out() / kPanelWidth;
  const std::int64_t piece = stored_columns(source_.quantization.format, kPackedDepth);
  parallel_for(threads, source_.experts() * panels, [&](std::int64_t index) {
    const Panel rows = matrix_of(from, index / panels).panel(index % panels * kPanelWidth);
    std::byte* to = static_cast<std::byte*>(packed.view().data) + index * kPanelWidth * rows.depth;
    for (std::int64_t offset = 0; offset < rows.depth; offset += piece) {
      for (int row = 0; row < kPanelWidth; ++row, to += piece)
        std::memcpy(to, rows.data + row * rows.row_bytes + offset, piece);
    }
  });
  codes_.copy = std::move(packed);
  packed_ = true;
}

void QuantizedWeights::sort_inputs(int threads) {
  const WeightReader reader(source_);
  const std::int64_t in = source_.in();
  std::vector<std::int64_t> placed;
  for (std::int64_t expert = 0; expert < source_.experts(); ++expert) {
    auto* inputs = static_cast<std::int32_t*>(order_.view().data) + expert * in;
    placed.assign(ceil_div(in, reader.group_size), 0);
    for (std::int32_t input = 0; input < in; ++input) {
      const std::int64_t group = reader.group(expert, input);
      inputs[group * reader.group_size + placed[group]++] = input;
    }
  }
  const TensorView& sorted = codes_.copy;
  parallel_for(threads, source_.experts() * source_.out(), [&](std::int64_t index) {
    const std::int64_t expert = index / source_.out();
    const std::int64_t start = reader.weight.offset(expert, index % source_.out(), 0);
    reorder_row(static_cast<const std::uint8_t*>(reader.weight.data) + start, reader.weight.strides[2],
                {order(expert), order(expert) + in}, is_four_bit(reader.format),
                static_cast<std::uint8_t*>(sorted.data) + index * sorted.shape[2]);
  });
}

}  // namespace moiety::cpu
