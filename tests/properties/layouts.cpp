#include "properties/layouts.hpp"

#include <cstring>
#include <utility>

#include "core/numeric.hpp"

namespace moiety::test {
namespace {

// The same view of the same bytes, where they lie in `memory`.
TensorView view_in(const TensorView& memory, const Placed& placed) {
  TensorView view = placed.view;
  view.data = static_cast<std::byte*>(memory.data) +
              (static_cast<std::byte*>(view.data) - static_cast<std::byte*>(placed.memory.data));
  view.device = memory.device;
  return view;
}

Placed moved(Tensors& tensors, Device device, const Placed& placed) {
  const TensorView memory = tensors.to(device, placed.memory);
  return {view_in(memory, placed), memory};
}

CallLayout layout_of_rows(WeightLayout layout) {
  return layout == WeightLayout::kTransposed  ? CallLayout::kTransposed
         : layout == WeightLayout::kPadded    ? CallLayout::kPadded
         : layout == WeightLayout::kUnaligned ? CallLayout::kUnaligned
                                              : CallLayout::kContiguous;
}

TensorView place_alone(Tensors& tensors, Device device, const TensorView& values, WeightLayout layout) {
  return place(tensors, device, values, values.dtype, layout_of_rows(layout)).view;
}

Projection place(Tensors& tensors, Device device, const Projection& projection, WeightLayout layout) {
  Projection placed = projection;
  Quantization& form = placed.quantization;
  for (TensorView* view :
       {&placed.weight, &placed.bias, &form.scales, &form.zeros, &form.group_index, &form.global_scale}) {
    *view = place_alone(tensors, device, *view, layout);
  }
  return placed;
}

// Gate's and up's weights, or their biases, as parts of one tensor.
void fuse(Tensors& tensors, Device device, TensorView& gate, TensorView& up, WeightLayout layout) {
  if (!gate.defined()) return;
  const std::int64_t width = gate.shape[1];
  Shape shape = shape_of(gate);
  shape[1] *= 2;
  const TensorView both = tensors.dirty(gate.dtype, shape);
  const auto half = [&](const TensorView& whole, int index) {
    if (layout == WeightLayout::kInterleaved) return whole.slice(1, index, width, 2);
    return whole.slice(1, (layout == WeightLayout::kUpThenGate ? 1 - index : index) * width, width);
  };
  copy(half(both, 0), gate);
  copy(half(both, 1), up);
  const TensorView whole = tensors.to(device, both);
  gate = half(whole, 0);
  up = half(whole, 1);
}

ExpertWeights place(Tensors& tensors, Device device, ExpertWeights weights, WeightLayout layout) {
  weights.down = place(tensors, device, weights.down, layout);
  const bool alike = !weights.gate.quantized() && !weights.up.quantized();
  if (weights.gated() && alike && layout >= WeightLayout::kGateThenUp && layout <= WeightLayout::kInterleaved) {
    fuse(tensors, device, weights.gate.weight, weights.up.weight, layout);
    fuse(tensors, device, weights.gate.bias, weights.up.bias, layout);
  } else {
    weights.gate = place(tensors, device, weights.gate, layout);
    weights.up = place(tensors, device, weights.up, layout);
  }
  return weights;
}

}  // namespace

Placed make_placed(Tensors& tensors, Device device, DType dtype, const Shape& shape, CallLayout layout) {
  const int last = static_cast<int>(shape.size()) - 1;
  const bool transposed = layout == CallLayout::kTransposed && last > 0;
  Shape stored = shape;
  if (transposed) std::swap(stored[last - 1], stored[last]);
  const Shape used = stored;

  const std::int64_t step = layout == CallLayout::kEveryOther ? 2 : 1;
  const std::int64_t first = layout == CallLayout::kUnaligned ? 1 : 0;
  stored[last] = stored[last] * step + 3 * first;
  if (layout == CallLayout::kPadded) stored[last] = round_up(stored[last], 8) + 8;
  if (layout == CallLayout::kPadded && last > 1) ++stored[last - 1];
  ++stored[0];  // catches a write past the end

  const TensorView memory = tensors.dirty(dtype, stored, device);
  TensorView view = memory.slice(last, first, used[last], step);
  for (int axis = 0; axis < last; ++axis) view = view.slice(axis, 0, used[axis]);
  return {transposed ? view.transpose(last - 1, last) : view, memory};
}

Placed place(Tensors& tensors, Device device, const TensorView& values, DType dtype, CallLayout layout) {
  if (!values.defined()) return {};
  const Placed placed = make_placed(tensors, {}, dtype, shape_of(values), layout);
  copy(placed.view, values);
  return moved(tensors, device, placed);
}

LayerWeights place(Tensors& tensors, Device device, const LayerWeights& weights, WeightLayout layout) {
  const auto alone = [&](const TensorView& values) { return place_alone(tensors, device, values, layout); };
  const RouterWeights& router = weights.router;
  return {{alone(router.weight), alone(router.bias), alone(router.selection_bias), alone(router.shared_gate)},
          place(tensors, device, weights.routed, layout),
          place(tensors, device, weights.shared, layout),
          place(tensors, device, weights.latent_in, layout),
          place(tensors, device, weights.latent_out, layout)};
}

Adapter place(Tensors& tensors, Device device, const Adapter& adapter) {
  Adapter placed = adapter;
  for (int target = 0; target < kTargets; ++target) {
    Lora& lora = placed.targets[target];
    const bool repeats_a = target > 0 && lora.a == adapter.targets[target - 1].a;
    lora.a = repeats_a ? placed.targets[target - 1].a : place_alone(tensors, device, lora.a, WeightLayout::kPadded);
    lora.b = place_alone(tensors, device, lora.b, WeightLayout::kPadded);
  }
  return placed;
}

Contents contents_of(const Placed& placed) {
  Tensors scratch;
  const TensorView memory = scratch.clone(placed.memory, placed.memory.dtype);
  const TensorView view = view_in(memory, placed);
  Contents contents{values_of(view)};
  copy(view, scratch.dirty(view.dtype, shape_of(view)));
  const std::size_t bytes = memory.elements() * size_of(memory.dtype);
  contents.gaps_intact = std::memcmp(memory.data, scratch.dirty(memory.dtype, shape_of(memory)).data, bytes) == 0;
  return contents;
}

}  // namespace moiety::test
