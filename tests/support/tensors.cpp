#include "support/tensors.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "core/runtime.hpp"
#include "core/text.hpp"

namespace moiety::test {
namespace {

template <class T>
TensorView view_of(const std::vector<T>& values, DType dtype, const Shape& shape) {
  const TensorView view = TensorView::contiguous(values.data(), dtype, {}, shape);
  if (view.elements() != std::ssize(values)) {
    fail(ErrorCode::kInvalidArgument, "{} values do not fill the shape {}", values.size(), shape_text(view));
  }
  return view;
}

template <class T>
std::vector<T> read_as(DType dtype, const TensorView& view) {
  std::vector<T> values(view.elements());
  copy(view_of(values, dtype, shape_of(view)), view);
  return values;
}

}  // namespace

// SplitMix64, which gives the same values with every standard library.
std::uint64_t Tensors::next() {
  std::uint64_t bits = state_ += 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

std::int64_t Tensors::pick(std::int64_t lowest, std::int64_t highest) {
  return lowest + static_cast<std::int64_t>(next() % (highest - lowest + 1));
}

TensorView Tensors::make(DType dtype, const Shape& shape, Device device) {
  return kept_.emplace_back(dtype, device, shape).view();
}

TensorView Tensors::dirty(DType dtype, const Shape& shape, Device device) {
  const TensorView view = make(dtype, shape, device);
  runtime_of(device).fill(view.data, 0xFF, view.elements() * size_of(dtype), {});
  return view;
}

TensorView Tensors::filled(DType dtype, const Shape& shape, float value) {
  const TensorView view = make(dtype, shape);
  fill(view, value);
  return view;
}

TensorView Tensors::floats(const Shape& shape, const std::vector<float>& values, DType dtype) {
  return clone(view_of(values, DType::kF32, shape), dtype);
}

TensorView Tensors::ids(const Shape& shape, const std::vector<std::int64_t>& values, DType dtype) {
  return clone(view_of(values, DType::kI64, shape), dtype);
}

TensorView Tensors::random(DType dtype, const Shape& shape, float deviation) {
  std::vector<float> values(TensorView::contiguous(nullptr, dtype, {}, shape).elements());
  const float half_width = std::sqrt(3.0F) * deviation;
  for (float& value : values) value = half_width * (static_cast<float>(next() >> 40) * 0x1p-23F - 1);
  return floats(shape, values, dtype);
}

TensorView Tensors::random_ids(const Shape& shape, std::int64_t lowest, std::int64_t highest, DType dtype) {
  std::vector<std::int64_t> values(TensorView::contiguous(nullptr, dtype, {}, shape).elements());
  for (std::int64_t& value : values) value = pick(lowest, highest);
  return ids(shape, values, dtype);
}

TensorView Tensors::clone(const TensorView& view, DType dtype, Device device) {
  const TensorView result = make(dtype, shape_of(view), device);
  copy(result, view);
  return result;
}

TensorView Tensors::to(Device device, const TensorView& view) {
  if (!view.defined() || view.device == device) return view;
  if (view.elements() == 0) return make(view.dtype, shape_of(view), device);
  const std::int64_t size = size_of(view.dtype);
  std::int64_t before = 0;
  std::int64_t bytes = size;
  for (int axis = 0; axis < view.ndim; ++axis) {
    const std::int64_t step = (view.shape[axis] - 1) * view.strides[axis] * size;
    before += std::max<std::int64_t>(-step, 0);
    bytes += std::abs(step);
  }
  std::byte* lowest = static_cast<std::byte*>(view.data) - before;
  const auto offset = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(lowest) % 256);
  const TensorView memory = make(DType::kU8, {offset + bytes}, device).slice(0, offset, bytes);
  copy(memory, TensorView::contiguous(lowest, DType::kU8, view.device, {bytes}));
  TensorView moved = view;
  moved.data = static_cast<std::byte*>(memory.data) + before;
  moved.device = device;
  return moved;
}

Routing Tensors::to(Device device, const Routing& routing) {
  return {to(device, routing.ids), to(device, routing.weights)};
}

AdapterChoice Tensors::to(Device device, const AdapterChoice& choice) {
  return {to(device, choice.ids), to(device, choice.seg_indptr), to(device, choice.req_to_lora),
          to(device, choice.enabled), to(device, choice.ranks)};
}

Projection Tensors::to(Device device, const Projection& projection) {
  Quantization form = projection.quantization;
  for (TensorView* view : {&form.scales, &form.zeros, &form.group_index, &form.global_scale}) *view = to(device, *view);
  return {to(device, projection.weight), to(device, projection.bias), form};
}

ExpertWeights Tensors::to(Device device, const ExpertWeights& weights) {
  return {to(device, weights.gate), to(device, weights.up), to(device, weights.down)};
}

LayerWeights Tensors::to(Device device, const LayerWeights& weights) {
  const RouterWeights& router = weights.router;
  return {{to(device, router.weight), to(device, router.bias), to(device, router.selection_bias),
           to(device, router.shared_gate), to(device, router.expert_scale)},
          to(device, weights.routed),
          to(device, weights.shared),
          to(device, weights.latent_in),
          to(device, weights.latent_out)};
}

Adapter Tensors::to(Device device, const Adapter& adapter) {
  Adapter moved;
  for (int target = 0; target < kTargets; ++target) {
    const Lora& lora = adapter.targets[target];
    const bool repeats_a = target > 0 && lora.a == adapter.targets[target - 1].a;
    moved.targets[target] = {repeats_a ? moved.targets[target - 1].a : to(device, lora.a), to(device, lora.b),
                             lora.scale};
  }
  return moved;
}

Workspace Tensors::workspace(std::size_t bytes, Device device) {
  constexpr std::int64_t kOffset = 16;
  const TensorView memory = dirty(DType::kU8, {kOffset + static_cast<std::int64_t>(bytes)}, device);
  return {static_cast<std::byte*>(memory.data) + kOffset, bytes};
}

Shape shape_of(const TensorView& view) { return {view.shape.begin(), view.shape.begin() + view.ndim}; }
std::vector<float> values_of(const TensorView& view) { return read_as<float>(DType::kF32, view); }
std::vector<std::int64_t> ids_of(const TensorView& view) { return read_as<std::int64_t>(DType::kI64, view); }

void fill(const TensorView& view, float value) {
  const std::vector<float> values(view.elements(), value);
  copy(view, view_of(values, DType::kF32, shape_of(view)));
}

}  // namespace moiety::test
