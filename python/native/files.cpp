#include "files.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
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

// The plain tensors, and the packed matrices.
nb::tuple read_dense(detail::Checkpoint& checkpoint, const std::string& dtype, int threads) {
  auto weights = [&] {
    const Unlocked unlocked;
    return checkpoint.read_dense(detail::parse_enum<DType>("dtype", dtype), threads);
  }();
  nb::dict plain;
  nb::dict packed;
  for (const auto& [name, raw] : weights.plain) plain[decode(name)] = to_python(raw);
  for (auto& [name, matrix] : weights.packed) packed[decode(name)] = nb::cast(std::move(matrix));
  return nb::make_tuple(plain, packed);
}

// Under the names of the fields of Python's `Quantized`.
nb::dict arrays_of(nb::handle self) {
  const Projection& projection = nb::cast<const detail::PackedMatrix&>(self).projection;
  const Quantization& quantization = projection.quantization;
  nb::dict arrays;
  for (const auto& [name, view] : {std::pair{"codes", projection.weight},
                                   {"scales", quantization.scales},
                                   {"zeros", quantization.zeros},
                                   {"group_index", quantization.group_index},
                                   {"global_scale", quantization.global_scale}}) {
    if (view.defined()) arrays[name] = View{view, nb::borrow(self)};
  }
  return arrays;
}

void bind_packed_matrix(nb::module_& module) {
  using detail::PackedMatrix;
  nb::class_<PackedMatrix>(module, "PackedMatrix")
      .def_prop_ro("arrays", arrays_of)
      .def_prop_ro("numbers", [](const PackedMatrix& self) { return to_dict(self.projection.quantization); })
      .def("dequantized", [](const PackedMatrix& self, int threads) {
        const detail::RawTensor values = [&] {
          const Unlocked unlocked;
          return self.dequantized(threads);
        }();
        return to_python(values);
      });
}

void describe(detail::Checkpoint& checkpoint, const nb::dict& values) {
  auto description = from_dict<detail::ExpertsDescription>(values);
  const Unlocked unlocked;
  checkpoint.describe(std::move(description));
}

std::unique_ptr<Bound<Layer>> load_layer(detail::Checkpoint& checkpoint, int index, const nb::dict& option_values) {
  const auto options = from_dict<LoadOptions>(option_values);
  const Unlocked unlocked;
  return hold(checkpoint.load_layer(index, options));
}

std::unique_ptr<Bound<Experts>> load_experts(detail::Checkpoint& checkpoint, int index, const nb::dict& config_values,
                                             const nb::dict& option_values) {
  const auto config = from_dict<ExpertsConfig>(config_values);
  const auto options = from_dict<LoadOptions>(option_values);
  const Unlocked unlocked;
  return std::make_unique<Bound<Experts>>(checkpoint.load_experts(index, config, options), checkpoint.model().experts(),
                                          false);
}

void bind_checkpoint(nb::module_& module) {
  using detail::Checkpoint;
  const nb::call_guard<Unlocked> unlocking;
  nb::class_<detail::Model>(module, "Model").def_prop_ro("moe_layers", &detail::Model::moe_layers);
  nb::class_<detail::BlockModule>(module, "BlockModule")
      .def_ro("name", &detail::BlockModule::name)
      .def_ro("returns_pair", &detail::BlockModule::returns_pair);
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def(nb::init<const Path&>())
      .def("json", &Checkpoint::json)
      .def("has_row", &Checkpoint::has_row)
      .def("block_module", &Checkpoint::block_module)
      .def("tensor_names", [](Checkpoint& self) { return decode_all(self.tensor_names()); })
      .def("describe", describe)
      .def("model", &Checkpoint::model)
      .def("block_bytes", &Checkpoint::block_bytes, unlocking)
      .def("load_layer", load_layer)
      .def("load_experts", load_experts)
      .def("read_dense", read_dense);
}

void bind_inspect(nb::module_& module) {
  const nb::call_guard<Unlocked> unlocking;
  nb::class_<Report>(module, "Report").def_ro("json", &Report::json).def_prop_ro("text", [](const Report& self) {
    return decode(self.text);
  });
  module.def(
      "inspect",
      [](const Path& folder, const std::optional<Path>& model, const AdapterLayout& layout) {
        return inspect(folder, {model.value_or(Path()), layout});
      },
      unlocking);
  module.def("inspect_against", detail::inspect_against, unlocking);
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
      .def("__init__",
           [](AdapterFiles* self, const detail::Model& model, const Path& folder, const AdapterLayout& layout) {
             const Unlocked unlocked;
             new (self) AdapterFiles(model, folder, layout);
           })
      .def(
          "read", [](AdapterFiles& self, const Bound<Layer>& layer) { return self.read(layer.level); }, unlocking)
      .def(
          "read", [](AdapterFiles& self, const Bound<Experts>& layer) { return self.read(layer.level); }, unlocking)
      .def("turn_to", &AdapterFiles::turn_to, unlocking)
      .def("notes", &AdapterFiles::notes, unlocking)
      .def("read_dense", &AdapterFiles::read_dense, unlocking)
      .def("exceeds_lora_beside_experts", &AdapterFiles::exceeds_lora_beside_experts)
      .def("targets", &AdapterFiles::targets)
      .def("flag", &AdapterFiles::flag)
      .def("setting", &AdapterFiles::setting);
}

nb::dict targets_of(nb::pointer_and_handle<HostAdapter> self) {
  nb::dict targets;
  for (int index = 0; index < kTargets; ++index) {
    const Lora& lora = self.p->targets[index];
    if (!lora.defined()) continue;
    const std::string name(name_of(static_cast<Target>(index)));
    targets[name.c_str()] =
        nb::make_tuple(View{lora.a, nb::borrow(self.h)}, View{lora.b, nb::borrow(self.h)}, lora.scale);
  }
  return targets;
}

}  // namespace

void bind_files(nb::module_& module, nb::class_<Bound<Layer>> layer) {
  nb::class_<AdapterLayout>(module, "Layout").def_static("of", [](const nb::dict& values) {
    return from_dict<AdapterLayout>(values);
  });
  layer.def("read_adapter", read_adapter);
  nb::class_<HostAdapter>(module, "HostAdapter", "An adapter that `Layer.read_adapter` has read into host memory.")
      .def_prop_ro("notes", [](const HostAdapter& self) { return decode_all(self.notes); })
      .def_prop_ro("_targets", targets_of);
  bind_packed_matrix(module);
  bind_checkpoint(module);
  bind_adapter_files(module);
  bind_inspect(module);
  module.def("files_for_layer", files_for_layer);
  module.def("base_model_of", [](const Path& adapter) { return decode(detail::base_model_of(adapter)); });
  module.def("shards_of", detail::shards_of);
  module.def("is_in_other_tower", detail::is_in_other_tower);
}

}  // namespace moiety::python
