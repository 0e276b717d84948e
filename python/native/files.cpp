#include "files.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "moiety/detail/dense.hpp"
#include "moiety/inspect.hpp"

namespace moiety::python {
namespace {

using Path = std::filesystem::path;
using LayoutNumbers = std::tuple<std::optional<int>, std::optional<int>, std::optional<int>>;

AdapterLayout to_layout(const LayoutNumbers& numbers) {
  const auto& [orientation, columns, gate_up] = numbers;
  AdapterLayout layout;
  if (orientation) layout.orientation = static_cast<AdapterLayout::Orientation>(*orientation);
  if (columns) layout.columns = static_cast<AdapterLayout::Columns>(*columns);
  if (gate_up) layout.gate_up = static_cast<AdapterLayout::GateUp>(*gate_up);
  return layout;
}

HostAdapter read_adapter(const Bound<Layer>& self, const Path& folder, const LayoutNumbers& layout) {
  const Unlocked unlocked;
  return self.level.read_adapter(folder, to_layout(layout));
}

nb::list decode_all(const std::vector<std::string>& notes) {
  nb::list decoded;
  for (const std::string& note : notes) decoded.append(decode(note));
  return decoded;
}

nb::tuple read_dense(const Path& folder, int dtype) {
  const detail::DenseWeights weights = [&] {
    const Unlocked unlocked;
    return detail::read_dense_weights(folder, static_cast<DType>(dtype));
  }();
  std::map<std::string, View> views;
  for (const auto& [name, values] : weights.dequantized) {
    const auto release = [](void* pointer) noexcept { delete static_cast<Tensor*>(pointer); };
    views[name] = {values, nb::capsule(new Tensor(values), release)};
  }
  return nb::make_tuple(weights.files, views);
}

}  // namespace

void bind_files(nb::module_& module, nb::class_<Bound<Layer>> layer) {
  layer.def("read_adapter", read_adapter);
  nb::class_<HostAdapter>(module, "HostAdapter", "An adapter that `Layer.read_adapter` has read into host memory.")
      .def_prop_ro("notes", [](const HostAdapter& self) { return decode_all(self.notes); });
  module.def("files_for_layer", files_for_layer);
  module.def("read_dense_weights", read_dense);
  module.def("inspect", [](const Path& folder, const std::optional<Path>& model, const LayoutNumbers& layout) {
    const Unlocked unlocked;
    return inspect(folder, {model.value_or(Path()), to_layout(layout)}).json;
  });
}

}  // namespace moiety::python
