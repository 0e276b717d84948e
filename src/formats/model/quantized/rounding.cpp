#include "formats/model/quantized/rounding.hpp"

#include <algorithm>
#include <cmath>

#include "core/weight_reader.hpp"
#include "formats/io/limits.hpp"
#include "formats/model/quantized/grid_search.hpp"
#include "formats/model/quantized/unpack.hpp"

namespace moiety::formats {
namespace {

constexpr std::int64_t kRowsAtOnce = 128;
constexpr std::int64_t kMaxBlock = 1024;  // of FP8, whose blocks are square

// A group is scaled so that its largest magnitude becomes this. For integers it is half a step past the greatest code:
// clamping there errs by half a step, no more than rounding does anywhere else, and the step is a little smaller.
float reach_of(WeightFormat format) {
  return format == WeightFormat::kFp8 ? 448 : static_cast<float>(default_zero(format)) - 0.5F;
}

// Returns the bits of the float. Without the sign they sort as magnitudes do, with NaN above all, so no NaN is missed.
std::uint32_t largest_magnitude(const float* values, std::int64_t count) {
  std::uint32_t largest = 0;
  for (std::int64_t i = 0; i < count; ++i) largest = std::max(largest, bits_as<std::uint32_t>(values[i]) & 0x7FFFFFFF);
  return largest;
}

// Writes one code to each byte. Codes of four bits are packed later.
void encode(WeightFormat format, const float* values, std::int64_t count, Grid grid, std::uint8_t* codes) {
  const auto [scale, zero] = grid;
  if (format == WeightFormat::kFp8) {
    for (std::int64_t i = 0; i < count; ++i) codes[i] = to_e4m3(values[i] / scale);
    return;
  }
  const int greatest = 2 * default_zero(format) - 1;
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves no bits for a fraction
  for (std::int64_t i = 0; i < count; ++i) {
    const int nearest = static_cast<int>(values[i] / scale + kRounder - kRounder);
    codes[i] = std::clamp(nearest + zero, 0, greatest);
  }
}

// Zero points would gain int8 too little to pay for their reading.
bool has_zeros(const MatrixForm& form) { return form.format == WeightFormat::kInt4; }

// Returns false if a value is not finite as `dtype`.
bool round_matrix(const TensorView& from, const MatrixForm& form, DType dtype, const ExpertSlots& to) {
  const std::int64_t in = form.in;
  const std::int64_t step = std::min(round_up(kRowsAtOnce, form.block_rows), form.out);
  const std::int64_t pitch = round_up(in, 2);
  const Tensor widened(DType::kF32, {}, {step, in});
  const auto* values = static_cast<const float*>(widened.view().data);
  std::vector<std::uint8_t> codes(step * pitch);
  auto* packed = static_cast<std::uint8_t*>(to.codes.data);
  std::int64_t scale_index = 0;

  for (std::int64_t first = 0; first < form.out; first += step) {
    const std::int64_t rows = std::min(step, form.out - first);
    copy(widened.view().slice(0, 0, rows), from.slice(0, first, rows));
    for (std::int64_t top = 0; top < rows; top += form.block_rows) {
      const std::int64_t bottom = std::min(top + form.block_rows, rows);
      for (std::int64_t left = 0; left < in; left += form.group_size) {
        const std::int64_t count = std::min(form.group_size, in - left);
        std::uint32_t largest = 0;
        for (std::int64_t row = top; row < bottom; ++row) {
          largest = std::max(largest, largest_magnitude(values + row * in + left, count));
        }
        if (!is_finite_as(dtype, bits_as<float>(largest))) return false;
        Grid grid{scale_as(form.scale_dtype, bits_as<float>(largest) / reach_of(form.format)),
                  default_zero(form.format)};
        if (has_zeros(form)) {
          grid = search_int4_grid(std::span(values + top * in + left, count), grid, form.scale_dtype);
          static_cast<std::uint8_t*>(to.zeros.data)[scale_index] = grid.zero;
        }
        store_float(to.scales.data, form.scale_dtype, scale_index++, grid.scale);
        for (std::int64_t row = top; row < bottom; ++row) {
          encode(form.format, values + row * in + left, count, grid, &codes[row * pitch + left]);
        }
      }
    }
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::uint8_t* own = &codes[row * pitch];
      if (!is_four_bit(form.format)) {
        packed = std::copy_n(own, in, packed);
        continue;
      }
      for (std::int64_t i = 0; i < pitch / 2; ++i) *packed++ = own[2 * i] | own[2 * i + 1] << 4;
    }
  }
  return true;
}

// Widens a range to multiples of `step`, within an axis of `size`.
Selection whole_cells(Range range, std::int64_t step, std::int64_t size) {
  const std::int64_t begin = range.begin / step * step;
  return {{begin, std::min(round_up(range.end(), step), size) - begin}};
}

// As `round_matrix`. A group's scale depends on all of it, so the groups that the window cuts are rounded whole.
bool round_window(const StoredView& from, const MatrixForm& whole, Window window, DType dtype, const ExpertSlots& to) {
  const Window cover{whole_cells(window.rows.range, whole.block_rows, whole.out),
                     whole_cells(window.columns.range, whole.group_size, whole.in)};
  const MatrixForm form = form_of(whole, cover);
  std::vector<Tensor> storage;
  const TensorView values = window_of(from, cover, storage).in_memory(storage);
  if (form.out == window.rows.size() && form.in == window.columns.size()) return round_matrix(values, form, dtype, to);

  const Tensor codes(to.codes.dtype, {}, {form.out, stored_columns(form.format, form.in)});
  const Tensor scales(form.scale_dtype, {}, {ceil_div(form.out, form.block_rows), ceil_div(form.in, form.group_size)});
  const Tensor zeros = has_zeros(form) ? Tensor(DType::kU8, {}, {form.out, scales.view().shape[1]}) : Tensor();
  if (!round_matrix(values, form, dtype, {.codes = codes, .scales = scales, .zeros = zeros})) return false;
  window.rows.range.begin -= cover.rows.range.begin;
  window.columns.range.begin -= cover.columns.range.begin;
  unpack_window({.form = form, .codes = codes.view(), .scales = scales.view(), .zeros = zeros.view()}, window, to);
  return true;
}

}  // namespace

// Only int4 loses enough for small groups to be worth their scales. FP8 activations need blocks of 128.
std::int64_t group_size_of(const QuantizeOptions& options) {
  if (options.group_size != -1) return options.group_size;
  return options.format == WeightFormat::kInt4 ? 32 : 128;
}

void check_quantize_options(const QuantizeOptions& options) {
  if (!is_integer(options.format) && options.format != WeightFormat::kFp8) {
    fail(ErrorCode::kInvalidArgument, "quantize.format: expected int4, int8 or fp8");
  }
  const std::int64_t most = options.format == WeightFormat::kFp8 ? kMaxBlock : kMaxSize;
  if (const std::int64_t size = group_size_of(options); size < 0 || size > most || size % 32 != 0) {
    fail(ErrorCode::kInvalidArgument,
         "quantize.group_size: expected a multiple of 32 up to {}, or 0 for a whole row, got {}", most,
         options.group_size);
  }
}

Projection round_to_nearest(std::string_view name, std::span<const StoredView> experts, const Window& window,
                            const QuantizeOptions& options, const Destination& to) {
  const std::int64_t out = experts.front().shape[0];
  const std::int64_t in = experts.front().shape[1];
  const bool fp8 = options.format == WeightFormat::kFp8;
  const std::int64_t group_size = group_size_of(options);
  const MatrixForm form{.format = options.format,
                        .out = out,
                        .in = in,
                        .group_size = group_size == 0 ? in : std::min(group_size, in),
                        .block_rows = fp8 ? std::clamp<std::int64_t>(group_size, 1, out) : 1,
                        .scale_dtype = fp8 ? DType::kF32 : to.dtype};
  return assemble(form_of(form, window), std::ssize(experts), {.zeros = has_zeros(form)}, to,
                  [&](std::int64_t expert, const ExpertSlots& slots) {
                    if (round_window(experts[expert], form, window, to.dtype, slots)) return;
                    fail(ErrorCode::kInvalidArgument,
                         "{}: matrix {} cannot be quantised, as it holds a value that is not finite as {}", name,
                         expert, name_of(to.dtype));
                  });
}

}  // namespace moiety::formats
