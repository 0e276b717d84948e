#include "formats/model/quantized/unpack.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/groups.hpp"
#include "core/weight_reader.hpp"
#include "formats/io/in_parallel.hpp"

namespace moiety::formats {
namespace {

// The field of an AWQ word that holds each of its eight outputs.
constexpr std::array<int, 8> kAwqFields{0, 4, 1, 5, 2, 6, 3, 7};

int bits_of(const StoredMatrix& matrix) { return is_four_bit(matrix.form.format) ? 4 : 8; }

// The words that hold these codes.
Range words_of(Range codes, int bits) {
  const std::int64_t first = codes.begin / (32 / bits);
  return {first, ceil_div(codes.end(), 32 / bits) - first};
}

std::int64_t stored_row(const StoredMatrix& matrix, std::int64_t row) {
  return matrix.first_row + row * matrix.row_step;
}

Range stored_rows(const StoredMatrix& matrix, const Selection& rows) {
  const Range cover = rows.cover();
  return {stored_row(matrix, cover.begin), (cover.count - 1) * matrix.row_step + 1};
}

// Part of an i32 matrix, transposed.
class TransposedWords {
 public:
  TransposedWords(const StoredView& stored, Range rows, Range columns)
      : words_(DType::kI32, {}, {columns.count, rows.count}), first_column_(columns.begin) {
    stored.slice(0, rows.begin, rows.count).slice(1, columns.begin, columns.count).transpose(0, 1).copy_to(words_);
  }

  // It starts at the first of `rows`.
  const std::uint32_t* column(std::int64_t index) const {
    return static_cast<const std::uint32_t*>(words_.view().data) + (index - first_column_) * words_.view().shape[1];
  }

 private:
  Tensor words_;
  std::int64_t first_column_;
};

// Fills a row with code(0), code(1), and so on.
template <class Code>
void pack_row(std::uint8_t* to, std::int64_t count, int bits, Code code) {
  if (bits == 8) {
    for (std::int64_t i = 0; i < count; ++i) to[i] = code(i);
    return;
  }
  for (std::int64_t i = 0; i < count / 2; ++i) to[i] = code(2 * i) | code(2 * i + 1) << 4;
  if (count % 2 != 0) to[count / 2] = code(count - 1);
}

// `from` is a canonical row that starts at input `first`.
void select_codes(const void* from, std::int64_t first, const Selection& columns, int bits, std::uint8_t* to) {
  const auto* bytes = static_cast<const std::uint8_t*>(from);
  const std::int64_t skipped_bits = (columns.range.begin - first) * bits;
  if (columns.is_range() && skipped_bits % 8 == 0) {
    std::memcpy(to, bytes + skipped_bits / 8, ceil_div(columns.size() * bits, 8));
    return;
  }
  pack_row(to, columns.size(), bits, [&](std::int64_t place) {
    const std::int64_t bit = (columns[place] - first) * bits;
    return bytes[bit >> 3] >> (bit & 7) & ((1 << bits) - 1);
  });
}

// Codes of four bits, which the file holds in a signed byte each.
void pack_signed_bytes(const StoredMatrix& matrix, const StoredView& from, const Window& window, const TensorView& to) {
  const std::int64_t in = window.columns.size();
  const Tensor wide(DType::kU8, {}, {window.rows.size(), in});
  copy_window(wide, from, window);
  const std::span codes(static_cast<const std::int8_t*>(wide.view().data), wide.bytes());
  if (std::ranges::any_of(codes, [](std::int8_t code) { return code < -8 || code > 7; })) {
    bad_file(*matrix.source->file, "tensor {} has codes that do not fit the config's 4 bits",
             in_quotes(matrix.source->name));
  }
  for (std::int64_t row = 0; row < window.rows.size(); ++row) {
    pack_row(static_cast<std::uint8_t*>(to.data) + row * to.shape[1], in, 4,
             [&](std::int64_t place) { return codes[row * in + place] + 8; });
  }
}

void invert_scales(const StoredMatrix& matrix, const TensorView& scales) {
  for (float& scale : std::span(static_cast<float*>(scales.data), scales.elements())) {
    scale = 1 / scale;
    if (std::isfinite(scale)) continue;
    bad_file(*matrix.source->file, "tensor {} has a scale that it cannot be divided by",
             in_quotes(matrix.source->name));
  }
}

void unpack_codes(const StoredMatrix& matrix, const Window& window, const TensorView& to) {
  const int bits = bits_of(matrix);
  const Selection& columns = window.columns;
  const Range rows = stored_rows(matrix, window.rows);
  const auto for_each_row = [&](auto visit) {
    for (std::int64_t row = 0; row < window.rows.size(); ++row) {
      visit(stored_row(matrix, window.rows[row]), static_cast<std::uint8_t*>(to.data) + row * to.shape[1]);
    }
  };
  if (matrix.packing == Packing::kRows || matrix.packing == Packing::kSignedRows) {
    const StoredView own = matrix.codes.slice(0, matrix.first_row, matrix.form.out, matrix.row_step);
    if (bits == 8) {
      copy_window(to, own, window);
    } else if (matrix.packing == Packing::kSignedRows) {
      return pack_signed_bytes(matrix, own, window, to);
    } else if (columns.is_range() && columns.range.begin % 2 == 0) {
      copy_window(to, own, {window.rows, {{columns.range.begin / 2, to.shape[1]}}});
    } else {
      std::vector<Tensor> storage;
      const TensorView held = matrix.codes.slice(0, rows.begin, rows.count).in_memory(storage);
      for_each_row([&](std::int64_t row, std::uint8_t* bytes) {
        select_codes(held.select(0, row - rows.begin).data, 0, columns, bits, bytes);
      });
    }
    if (matrix.packing == Packing::kRows) return;
    for (std::uint8_t& code : std::span(static_cast<std::uint8_t*>(to.data), to.elements())) code ^= 0x80;
  } else if (matrix.packing == Packing::kGptq) {
    // Little-endian words of one output's codes are that row's bytes.
    const Range held = words_of(columns.cover(), bits);
    const TransposedWords words(matrix.codes, held, rows);
    for_each_row([&](std::int64_t row, std::uint8_t* bytes) {
      select_codes(words.column(row), held.begin * (32 / bits), columns, bits, bytes);
    });
  } else {
    // AWQ has no act-order, so its columns are a range.
    const TransposedWords words(matrix.codes, columns.range, words_of(rows, 4));
    for_each_row([&](std::int64_t row, std::uint8_t* bytes) {
      pack_row(bytes, columns.size(), 4,
               [from = words.column(row / 8), shift = 4 * kAwqFields[row % 8]](std::int64_t place) {
                 return from[place] >> shift & 15;
               });
    });
  }
}

void unpack_zeros(const StoredMatrix& matrix, const Selection& rows, const Selection& groups, const TensorView& to) {
  const int bits = bits_of(matrix);
  const Range held = groups.cover();
  const TransposedWords words(matrix.zeros, held, words_of(stored_rows(matrix, rows), bits));
  const std::uint32_t greatest = (1U << bits) - 1;
  const std::uint32_t ones = matrix.zero_rule == ZeroRule::kAsTheyAre ? 0 : ~0U / greatest;
  auto* zeros = static_cast<std::uint8_t*>(to.data);
  bool lost = false;
  for (std::int64_t index = 0; index < rows.size(); ++index) {
    const std::int64_t row = stored_row(matrix, rows[index]);
    const std::uint32_t* from = words.column(row / (32 / bits));
    const std::int64_t place = row % (32 / bits);
    const std::int64_t shift = bits * (matrix.packing == Packing::kAwq ? kAwqFields[place] : place);
    for (std::int64_t group = 0; group < groups.size(); ++group) {
      const std::uint32_t word = from[groups[group] - held.begin];
      lost |= (word >> shift & greatest) == greatest;
      *zeros++ = (word + ones) >> shift & greatest;
    }
  }
  if (lost && matrix.zero_rule == ZeroRule::kFieldsLessOne) {
    unsupported(*matrix.source->file,
                "tensor {} has a zero point of 0, which checkpoint_format 'gptq' loses unless meta.quantizer names "
                "gptqmodel 0.9.0 or later",
                in_quotes(matrix.source->name));
  }
}

void unpack_order(const StoredMatrix& matrix, const TensorView& to) {
  matrix.group_index.copy_to(to);
  if (const auto reason = why_not_an_order(to, matrix.form.group_size)) {
    bad_file(*matrix.source->file, "the g_idx of tensor {} is no order of groups of {}: {}",
             in_quotes(matrix.source->name), matrix.form.group_size, *reason);
  }
}

// A GPU decodes weights to the layer's dtype, and f16 has far less range than scales have. A bound from the largest
// scale usually settles it. Only if that fails is every weight decoded.
void check_fits_f16(const StoredMatrix& matrix, const MatrixForm& form, const ExpertSlots& slots) {
  float largest_scale = 0;
  for (std::int64_t i = 0, count = slots.scales.elements(); i < count; ++i) {
    largest_scale = std::max(largest_scale, std::abs(load_scale(slots.scales.data, form.scale_dtype, i)));
  }
  const float largest_code = form.format == WeightFormat::kFp8 ? 448 : is_four_bit(form.format) ? 15 : 255;
  if (is_finite_as(DType::kF16, largest_code * largest_scale * *slots.global_scale)) return;

  const auto stacked = [](const TensorView& view) { return view.defined() ? view.repeat(0) : view; };
  const WeightReader reader({.weight = stacked(slots.codes),
                             .quantization = {.format = form.format,
                                              .group_size = form.group_size,
                                              .block_rows = form.block_rows,
                                              .scales = stacked(slots.scales),
                                              .zeros = stacked(slots.zeros),
                                              .group_index = stacked(slots.group_index)}});
  for (std::int64_t row = 0; row < form.out; ++row) {
    for (std::int64_t column = 0; column < form.in; ++column) {
      if (is_finite_as(DType::kF16, reader.value(0, row, column) * *slots.global_scale)) continue;
      bad_file(*matrix.source->file, "tensor {} has values that are not finite as f16; load it with a wider dtype",
               in_quotes(matrix.source->name));
    }
  }
}

// The group size for a slice of an axis whose groups have `step` entries. The slice's groups count from its own start,
// and each must lie within one of the original groups, so that it has one scale.
std::int64_t step_within(Range range, std::int64_t step) {
  return range.begin / step == (range.end() - 1) / step ? range.count : std::gcd(step, range.begin);
}

// For each of the slice's groups of `new_step` entries, the original group of `step` that holds it.
Selection cells_of(const Selection& entries, std::int64_t step, std::int64_t new_step) {
  Selection cells{{entries.range.begin / step, ceil_div(entries.size(), new_step)}};
  if (entries.is_range() && (new_step == step || cells.size() == 1)) return cells;
  for (std::int64_t cell = 0; cell < cells.size(); ++cell) {
    cells.listed.push_back(static_cast<std::int32_t>(entries[cell * new_step] / step));
  }
  return cells;
}

}  // namespace

MatrixForm form_of(const MatrixForm& whole, const Window& window) {
  MatrixForm form = whole;
  form.out = window.rows.size();
  form.in = window.columns.size();
  form.block_rows = window.rows.is_range() ? step_within(window.rows.range, whole.block_rows) : 1;
  form.group_size = step_within(window.columns.range, whole.group_size);
  return form;
}

void unpack_window(const StoredMatrix& matrix, const Window& window, const ExpertSlots& to) {
  const MatrixForm form = form_of(matrix.form, window);
  // Listed columns are a range of the inputs sorted by group, so for them too the range gives the groups.
  const Selection groups = cells_of({window.columns.range}, matrix.form.group_size, form.group_size);
  unpack_codes(matrix, window, to.codes);
  copy_window(to.scales, matrix.scales, {cells_of(window.rows, matrix.form.block_rows, form.block_rows), groups});
  if (matrix.scales_divide) invert_scales(matrix, to.scales);
  if (matrix.zeros.defined() && matrix.zeros.dtype == DType::kU8) {
    copy_window(to.zeros, matrix.zeros, {window.rows, groups});
  } else if (matrix.zeros.defined()) {
    unpack_zeros(matrix, window.rows, groups, to.zeros);
  }
  if (matrix.group_index.defined() && to.group_index.defined()) unpack_order(matrix, to.group_index);
  *to.global_scale = matrix.global_scale.value_or(1);
}

Projection unpack(std::span<const StoredMatrix> experts, std::span<const Window> windows, const Destination& to) {
  const MatrixForm& whole = experts.front().form;
  Extras extras;
  for (const StoredMatrix& matrix : experts) {
    extras.zeros |= matrix.zeros.defined();
    extras.group_index |= matrix.group_index.defined() && windows.front().columns.is_all(whole.in);
    extras.global_scale |= matrix.global_scale.has_value();
  }
  const MatrixForm form = form_of(whole, windows.front());
  return assemble(form, std::ssize(experts), extras, to, [&](std::int64_t expert, const ExpertSlots& slots) {
    unpack_window(experts[expert], windows[expert], slots);
    if (to.dtype == DType::kF16) check_fits_f16(experts[expert], form, slots);
  });
}

ChannelOrders sorted_inputs(std::span<const StoredMatrix> experts) {
  ChannelOrders orders;
  for (const StoredMatrix& matrix : experts) {
    std::vector<std::int32_t>& order = orders.emplace_back(matrix.form.in);
    std::iota(order.begin(), order.end(), 0);
    if (!matrix.group_index.defined()) continue;
    std::vector<std::int32_t> groups(matrix.form.in);
    unpack_order(matrix, TensorView::contiguous(groups.data(), DType::kI32, {}, {matrix.form.in}));
    std::ranges::sort(order, {}, [&](std::int32_t input) { return std::pair(groups[input], input); });
  }
  return std::ranges::all_of(orders, std::ranges::is_sorted) ? ChannelOrders() : orders;
}

Projection unpack_whole(const StoredMatrix& matrix, DType dtype, std::vector<Tensor>& storage) {
  const Window all{Selection::all(matrix.form.out), Selection::all(matrix.form.in)};
  return unpack({&matrix, 1}, {&all, 1}, {.dtype = dtype, .threads = 1, .storage = storage});
}

Tensor dequantize(const Projection& matrix, int threads) {
  const WeightReader reader(matrix);
  const std::int64_t out = matrix.out();
  const std::int64_t in = matrix.in();
  Tensor values(DType::kF32, {}, {out, in});
  auto* to = static_cast<float*>(values.view().data);
  in_parallel(out, out * in > 1 << 20 ? threads : 1, [&](std::int64_t row) {
    for (std::int64_t column = 0; column < in; ++column) to[row * in + column] = reader.value(0, row, column);
  });
  return values;
}

Tensor dequantize(const StoredMatrix& matrix) {
  std::vector<Tensor> storage;
  return dequantize(unpack_whole(matrix, DType::kF32, storage), 1);
}

}  // namespace moiety::formats
