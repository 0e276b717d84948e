#include "files.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "moiety/detail/adapter_files.hpp"
#include "moiety/detail/downloads.hpp"
#include "moiety/inspect.hpp"

namespace moiety::python {
namespace {

using Path = std::filesystem::path;

HostAdapter read_adapter(const Bound<Layer>& self, const Path& folder, const AdapterLayout& layout) {
  const Unlocked unlocked;
  return self.level.read_adapter(folder, layout);
}

nb::list decode_all(const std::vector<std::string>& notes) {
  nb::list decoded;
  for (const std::string& note : notes) decoded.append(decode(note));
  return decoded;
}

// Its dtype as safetensors spells it, its shape, and its bytes.
nb::tuple to_python(const detail::RawTensor& raw) {
  const auto release = [](void* pointer) noexcept { delete static_cast<Tensor*>(pointer); };
  const auto bytes = static_cast<std::int64_t>(raw.memory.bytes());
  return nb::make_tuple(raw.dtype, raw.shape,
                        View{TensorView::contiguous(raw.memory.view().data, DType::kU8, {}, {bytes}),
                             nb::capsule(new Tensor(raw.memory), release)});
}

nb::dict read_dense(const Path& folder, const std::string& dtype, int threads) {
  const auto weights = [&] {
    const Unlocked unlocked;
    return detail::read_dense_weights(folder, detail::parse_enum<DType>("dtype", dtype), threads);
  }();
  nb::dict tensors;
  for (const auto& [name, raw] : weights) tensors[decode(name)] = to_python(raw);
  return tensors;
}

void bind_adapter_files(nb::module_& module) {
  using detail::AdapterFiles;
  using Dense = detail::DenseAdapterTensor;
  const nb::call_guard<Unlocked> unlocking;
  nb::class_<Dense>(module, "DenseAdapterTensor")
      .def_ro("key", &Dense::key)
      .def_ro("layer", &Dense::layer)
      .def_ro("name", &Dense::name)
      .def_ro("rank", &Dense::rank)
      .def_ro("scale", &Dense::scale)
      .def_prop_ro("values", [](const Dense& self) { return to_python(self.values); });
  nb::class_<AdapterFiles>(module, "AdapterFiles")
      .def_static(
          "open",
          [](const Bound<Layer>& layer, const Path& folder, const AdapterLayout& layout) {
            return AdapterFiles(layer.level, folder, layout);
          },
          unlocking)
      .def(
          "read", [](AdapterFiles& self, const Bound<Layer>& layer) { return self.read(layer.level); }, unlocking)
      .def("notes", &AdapterFiles::notes, unlocking)
      .def("read_dense", &AdapterFiles::read_dense, unlocking)
      .def("targets", &AdapterFiles::targets)
      .def("flag", &AdapterFiles::flag);
}

}  // namespace

void bind_files(nb::module_& module, nb::class_<Bound<Layer>> layer) {
  nb::class_<AdapterLayout>(module, "Layout").def_static("of", [](const nb::dict& values) {
    return from_dict<AdapterLayout>(values);
  });
  layer.def("read_adapter", read_adapter);
  nb::class_<HostAdapter>(module, "HostAdapter", "An adapter that `Layer.read_adapter` has read into host memory.")
      .def_prop_ro("notes", [](const HostAdapter& self) { return decode_all(self.notes); });
  bind_adapter_files(module);
  module.def("files_for_layer", files_for_layer);
  module.def("check_model_config", detail::check_model_config);
  module.def("shards_of", detail::shards_of);
  module.def("read_dense_weights", read_dense);
  module.def("is_block_name", detail::is_block_name);
  module.def("is_in_other_tower", detail::is_in_other_tower);
  module.def("inspect", [](const Path& folder, const std::optional<Path>& model, const AdapterLayout& layout) {
    const Unlocked unlocked;
    return inspect(folder, {model.value_or(Path()), layout}).json;
  });
}

}  // namespace moiety::python
