#include "formats/model/quantized/assemble.hpp"

#include <algorithm>

#include "core/weight_reader.hpp"
#include "formats/io/in_parallel.hpp"

namespace moiety::formats {
namespace {

template <class T>
std::span<T> entries(const Tensor& tensor) {
  return {static_cast<T*>(tensor.view().data), static_cast<std::size_t>(tensor.view().elements())};
}

TensorView part_of(const Tensor& tensor, std::int64_t expert) {
  return tensor.view().defined() ? tensor.view().select(0, expert) : TensorView();
}

TensorView keep(const Tensor& on_host, const Destination& to) {
  const TensorView& view = on_host;
  if (to.device == view.device) return to.storage.emplace_back(on_host);
  const TensorView moved = to.storage.emplace_back(view.dtype, to.device, std::span(view.shape).first(view.ndim));
  copy(moved, view);
  return moved;
}

}  // namespace

Projection assemble(const MatrixForm& form, std::int64_t experts, Extras extras, const Destination& to,
                    const std::function<void(std::int64_t expert, const ExpertSlots&)>& fill) {
  const std::int64_t groups = ceil_div(form.in, form.group_size);
  const std::int64_t columns = stored_columns(form.format, form.in);
  const DType code_dtype = form.format == WeightFormat::kFp8 ? DType::kF8E4M3 : DType::kU8;
  const Tensor codes(code_dtype, to.device, {experts, form.out, columns});
  const Tensor scales(form.scale_dtype, {}, {experts, ceil_div(form.out, form.block_rows), groups});
  const Tensor zeros = extras.zeros ? Tensor(DType::kU8, {}, {experts, form.out, groups}) : Tensor();
  const Tensor order = extras.group_index ? Tensor(DType::kI32, {}, {experts, form.in}) : Tensor();
  const Tensor global_scale(DType::kF32, {}, {experts});

  const auto usual_zero = static_cast<std::uint8_t>(default_zero(form.format));
  std::vector<std::int32_t> usual_order(order.view().elements());
  for (std::int64_t i = 0; i < std::ssize(usual_order); ++i) {
    usual_order[i] = static_cast<std::int32_t>(i % form.in / form.group_size);
  }
  std::ranges::fill(entries<std::uint8_t>(zeros), usual_zero);
  std::ranges::copy(usual_order, entries<std::int32_t>(order).begin());
  std::ranges::fill(entries<float>(global_scale), 1.F);

  in_parallel(experts, to.threads, [&](std::int64_t expert) {
    const bool in_place = to.device.kind == DeviceKind::kCpu;
    const Tensor staged = in_place ? Tensor() : Tensor(code_dtype, {}, {form.out, columns});
    fill(expert, {in_place ? part_of(codes, expert) : staged.view(), part_of(scales, expert), part_of(zeros, expert),
                  part_of(order, expert), &entries<float>(global_scale)[expert]});
    if (!in_place) copy(part_of(codes, expert), staged);
  });

  Projection projection{.weight = to.storage.emplace_back(codes)};
  Quantization& result = projection.quantization;
  result = {form.format, to.dtype, form.in, form.group_size, form.block_rows, keep(scales, to)};
  if (std::ranges::count(entries<std::uint8_t>(zeros), usual_zero) < zeros.view().elements()) {
    result.zeros = keep(zeros, to);
  }
  if (!std::ranges::equal(entries<std::int32_t>(order), usual_order)) result.group_index = keep(order, to);
  if (extras.global_scale) result.global_scale = keep(global_scale, to);
  synchronize(to.device);
  return projection;
}

}  // namespace moiety::formats
