#include "backends/cpu/weights.hpp"

#include <cstring>

#include "core/threads.hpp"

namespace moiety::cpu {
namespace {

// In squares, so that a transposed source is read by whole cache lines.
template <int kSize>
void copy_panel(const TensorView& to, const TensorView& from, std::int64_t expert, std::int64_t first_row) {
  const std::int64_t depth = from.shape[2];
  const std::int64_t row_stride = from.strides[1];
  const std::int64_t column_stride = from.strides[2];
  const std::int64_t end_row = first_row + panel_width(first_row, from.shape[1]);
  auto* target = static_cast<std::byte*>(to.data) + expert * to.strides[0] * kSize;
  const auto* source = static_cast<const std::byte*>(from.data) + expert * from.strides[0] * kSize;
  for (std::int64_t first = 0; first < depth; first += kPanelWidth) {
    const std::int64_t end = first + panel_width(first, depth);
    for (std::int64_t row = first_row; row < end_row; ++row) {
      for (std::int64_t column = first; column < end; ++column) {
        std::memcpy(target + (row * depth + column) * kSize,
                    source + (row * row_stride + column * column_stride) * kSize, kSize);
      }
    }
  }
}

}  // namespace

Matrix matrix_of(const TensorView& weight, std::int64_t expert) {
  const std::int64_t size = size_of(weight.dtype);
  return {static_cast<const std::byte*>(weight.data) + expert * weight.strides[0] * size, weight.strides[1] * size,
          weight.shape[1], weight.shape[2]};
}

void copy_weights(const TensorView& to, const TensorView& from, int threads) {
  const std::int64_t panels = ceil_div(from.shape[1], kPanelWidth);
  const auto copy = size_of(from.dtype) == 2 ? copy_panel<2> : copy_panel<4>;
  parallel_for(threads, from.shape[0] * panels,
               [&](std::int64_t index) { copy(to, from, index / panels, index % panels * kPanelWidth); });
}

Weights::Weights(const Projection& projection, int threads) : source_(projection) {
  const TensorView& weight = source_.weight;
  if (source_.quantized()) quantized_.emplace(source_, threads);
  if (!defined() || quantized_ || has_contiguous_rows(weight)) return;
  copy_ = Tensor(weight.dtype, weight.device, {weight.shape[0], weight.shape[1], weight.shape[2]});
  refresh(threads);
}

void Weights::refresh(int threads) {
  if (quantized_) quantized_->refresh(threads);
  if (copied()) copy_weights(copy_, source_.weight, threads);
}

}  // namespace moiety::cpu
