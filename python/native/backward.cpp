#include "backward.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

namespace moiety::python {
namespace {

TensorView factor_gradient(nb::handle array, const std::string& name) {
  if (array.is_none()) return {};
  const TensorView view = Array(array, name, true).view();
  return view.ndim == 2 ? view.repeat(0) : view;
}

std::vector<AdapterGradients> to_adapter_gradients(const AdapterPool& pool, const nb::dict& factors) {
  std::vector<AdapterGradients> adapters;
  adapters.reserve(factors.size());
  for (const auto [id, targets] : factors) {
    AdapterGradients& adapter = adapters.emplace_back();
    adapter.id = cast_or_refuse<int>("an adapter's id", id);
    for (const auto [key, pair] : cast_or_refuse<nb::dict>("an adapter's gradients", targets)) {
      const auto name = cast_or_refuse<std::string>("an adapter's target", key);
      adapter.factors[detail::target_named(pool, name)] = {
          factor_gradient(nb::object(pair[0]), "gradients." + name + ".a"),
          factor_gradient(nb::object(pair[1]), "gradients." + name + ".b")};
    }
  }
  return adapters;
}

template <class Level, class AnyBatch>
Saved forward_for_backward(const Bound<Level>& self, nb::dict arrays, std::uintptr_t stream) {
  PythonCall call(self.callee, std::move(arrays), to_stream(stream));
  const auto batch = call.batch<AnyBatch>();
  const Workspace memory = call.saved_memory();
  const Workspace workspace = call.workspace(workspace_bytes_for(self.level, batch));
  const Unlocked unlocked;
  const Saved saved = self.level.forward_for_backward(batch, memory, workspace, to_stream(stream));
  if constexpr (std::is_same_v<Level, Layer>) {
    if (batch.others.logits.defined()) self.level.logits(saved, batch.others.logits, to_stream(stream));
  }
  call.finish();
  return {.stamp = saved.stamp};  // the backward is given the array again, which torch may have moved by then
}

template <class Level, class AnyBatch, class AnyGradients,
          void (Level::*kMethod)(const Saved&, const AnyBatch&, const AnyGradients&, Workspace, Stream) const>
void backward(const Bound<Level>& self, Saved saved, nb::dict arrays, const nb::dict& factors, std::uintptr_t stream) {
  PythonCall call(self.callee, std::move(arrays), to_stream(stream));
  auto batch = call.batch<Extended<AnyBatch, AnyGradients>>();
  const std::vector<AdapterGradients> adapters = to_adapter_gradients(*self.callee.pool, factors);
  batch.others.adapters = adapters;
  if constexpr (!std::is_same_v<Level, Linear>) saved.memory = call.saved_memory();
  const Workspace workspace = call.workspace(self.level.backward_workspace_bytes(batch.input.shape[0]));
  const Unlocked unlocked;
  (self.level.*kMethod)(saved, batch, batch.others, workspace, to_stream(stream));
  call.finish();
}

template <class Level>
std::size_t backward_workspace_bytes(const Bound<Level>& self, std::int64_t tokens) {
  return self.level.backward_workspace_bytes(tokens);
}

template <class Level>
nb::class_<Bound<Level>> with_sizes(nb::class_<Bound<Level>> type) {
  using Self = Bound<Level>;
  return type.def("why_not_differentiable", [](const Self& self) { return self.level.why_not_differentiable(); })
      .def("saved_bytes", [](const Self& self, std::int64_t tokens) { return self.level.saved_bytes(tokens); })
      .def("backward_workspace_bytes", backward_workspace_bytes<Level>);
}

}  // namespace

nb::class_<Bound<Experts>> with_backward(nb::class_<Bound<Experts>> type) {
  return with_sizes(std::move(type))
      .def("forward_for_backward", forward_for_backward<Experts, Batch>)
      .def("backward", backward<Experts, Batch, Gradients, &Experts::backward>);
}

nb::class_<Bound<Layer>> with_backward(nb::class_<Bound<Layer>> type) {
  return with_sizes(std::move(type))
      .def("forward_for_backward", forward_for_backward<Layer, Extended<LayerBatch, HandedOut>>)
      .def("backward", backward<Layer, LayerBatch, LayerGradients, &Layer::backward>);
}

nb::class_<Bound<Linear>> with_backward(nb::class_<Bound<Linear>> type) {
  using Self = Bound<Linear>;
  return type.def("why_not_differentiable", [](const Self& /*self*/) { return nb::none(); })
      .def("backward_workspace_bytes", backward_workspace_bytes<Linear>)
      .def("save", [](const Self& self) { return self.level.save(); })
      .def("backward", backward<Linear, LinearBatch, LinearGradients, &Linear::backward>)
      .def("backward_of_update", backward<Linear, LinearBatch, LinearGradients, &Linear::backward_of_update>);
}

}  // namespace moiety::python
