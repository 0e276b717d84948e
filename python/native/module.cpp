// moiety._native. The package wraps it; _native.pyi gives its signatures.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

#include "backward.hpp"
#include "bound.hpp"
#include "callbacks.hpp"
#include "files.hpp"
#include "moiety/detail/copies.hpp"
#include "moiety/detail/packed_parts.hpp"
#include "moiety/moiety.h"
#include "moiety/moiety.hpp"
#include "parallel.hpp"
#include "pool.hpp"

namespace moiety::python {
namespace {

using Path = std::filesystem::path;

void translate_error(const std::exception_ptr& thrown, void* /*unused*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object type =
        nb::module_::import_("moiety._errors").attr("BY_CODE")[nb::int_(static_cast<int>(error.code()))];
    PyErr_SetObject(type.ptr(), decode(error.what()).ptr());
  }
}

// NumPy has no E8M0 of its own, so scales of uint8 stand for it.
LayerWeights to_weights(const nb::dict& arrays) {
  auto weights = from_dict<LayerWeights>(arrays);
  detail::for_each_projection(weights, [](std::string_view /*name*/, Projection& projection) {
    DType& dtype = projection.quantization.scales.dtype;
    if (dtype == DType::kU8) dtype = DType::kF8E8M0;
  });
  return weights;
}

nb::tuple quantize_array(nb::handle array, const nb::dict& values, std::uintptr_t stream) {
  const TensorView weight = Array(array, "weight").view();
  const auto options = from_dict<QuantizeOptions>(values);
  auto* result = [&] {
    const Unlocked unlocked;
    return new QuantizedProjection(quantize(weight, options, to_stream(stream)));
  }();
  const nb::capsule owner(result, [](void* pointer) noexcept { delete static_cast<QuantizedProjection*>(pointer); });
  const nb::object zeros = result->zeros.view().defined() ? nb::cast(View{result->zeros, owner}) : nb::none();
  return nb::make_tuple(View{result->weight, owner}, View{result->scales, owner}, zeros,
                        to_dict(result->projection.quantization));
}

// The GIL is released wherever the library may wait, for a lock too: its holder may be about to run a Python hook.
template <class Level>
nb::class_<Bound<Level>> bind_level(nb::module_& module, const char* name) {
  using Self = Bound<Level>;
  const nb::call_guard<Unlocked> unlocking;
  nb::class_<Self> type(module, name);
  type.def_prop_ro("device", [](const Self& self) { return self.level.device().name(); })
      .def_prop_ro("backend", [](const Self& self) { return self.level.backend(); })
      .def_prop_ro("copied_bytes", [](const Self& self) { return self.level.copied_bytes(); })
      .def("workspace_bytes", [](const Self& self, std::int64_t tokens) { return self.level.workspace_bytes(tokens); })
      .def(
          "weights_changed", [](Self& self, std::uintptr_t stream) { self.level.weights_changed(to_stream(stream)); },
          unlocking)
      .def(
          "take_faults", [](Self& self, std::uintptr_t stream) { return self.level.take_faults(to_stream(stream)); },
          unlocking)
      .def_prop_ro("pool", [](Self& self) -> AdapterPool& { return *self.callee.pool; });
  return type;
}

void bind_experts(nb::module_& module) {
  with_backward(bind_level<Experts>(module, "Experts"))
      .def_static("create",
                  [](const nb::dict& config_values, const nb::dict& arrays, const nb::dict& option_values) {
                    const auto config = from_dict<ExpertsConfig>(config_values);
                    const auto weights = to_weights(arrays);
                    const auto options = from_dict<Options>(option_values);
                    const Unlocked unlocked;
                    return std::make_unique<Bound<Experts>>(Experts(config, weights.routed, weights.shared, options),
                                                            weights.routed.experts(), config.no_combine);
                  })
      .def("slab_workspace_bytes",
           [](const Bound<Experts>& self, std::int64_t rows) { return self.level.slab_workspace_bytes(rows); })
      .def("packed_bytes", [](const Bound<Experts>& self) { return detail::PackedParts::bytes(self.level); })
      .def("move_packed",
           [](Bound<Experts>& self, const nb::list& arrays, bool fill, std::uintptr_t stream) {
             std::vector<TensorView> parts;
             for (const nb::handle array : arrays) parts.push_back(Array(array, "parts").view());
             detail::PackedParts::move(self.level, parts, fill, to_stream(stream));
           })
      .def("unpack",
           [](const Bound<Experts>& self, const nb::dict& arrays, std::uintptr_t stream) {
             detail::PackedParts::unpack(self.level, to_weights(arrays).routed, to_stream(stream));
           })
      .def("forward", &Bound<Experts>::run<Batch, &Experts::forward>);
}

// One output of a Linear, under the keys that errors name.
struct NamedProjection {
  std::string name;
  Projection projection;
};

void for_each_field(NamedProjection& named, auto visit) {
  Quantization& form = named.projection.quantization;
  visit(named.name + ".weight", named.projection.weight);
  visit(named.name + ".bias", named.projection.bias);
  visit(named.name + ".weight_quantization", form);
  visit(named.name + ".weight_scales", form.scales);
  visit(named.name + ".weight_zeros", form.zeros);
  visit(named.name + ".weight_group_index", form.group_index);
  visit(named.name + ".weight_global_scale", form.global_scale);
}

// Its arrays may lack the first axis, of one expert.
Projection to_projection(const std::string& name, const nb::dict& arrays) {
  Projection projection = from_dict(arrays, NamedProjection{name}).projection;
  Quantization& form = projection.quantization;
  if (form.scales.dtype == DType::kU8) form.scales.dtype = DType::kF8E8M0;
  for (TensorView* matrix : {&projection.weight, &form.scales, &form.zeros}) {
    if (matrix->ndim == 2) *matrix = matrix->repeat(0);
  }
  for (TensorView* vector : {&projection.bias, &form.group_index}) {
    if (vector->ndim == 1) *vector = vector->repeat(0);
  }
  return projection;
}

void run_linear(const Bound<Linear>& self, nb::dict arrays, std::uintptr_t stream) {
  static const nb::handle first_updated = nb::str(kLinearOutputKeys[0][1].data()).release();
  const bool adds = arrays.contains(first_updated);
  PythonCall call(self.callee, std::move(arrays), to_stream(stream));
  const auto batch = call.batch<LinearBatch>();
  const Linear& linear = self.level;
  const std::int64_t tokens = batch.input.shape[0];
  const Workspace workspace =
      call.workspace(adds ? linear.update_workspace_bytes(tokens) : linear.workspace_bytes(tokens));
  const Unlocked unlocked;
  adds ? linear.add_update(batch, workspace, to_stream(stream)) : linear.forward(batch, workspace, to_stream(stream));
  call.finish();
}

void bind_linear(nb::module_& module) {
  using Self = Bound<Linear>;
  using Names = std::vector<std::string>;
  with_backward(bind_level<Linear>(module, "Linear"))
      .def_static("create",
                  [](const Names& names, const std::vector<nb::dict>& arrays, const nb::dict& option_values) {
                    std::vector<Projection> weights(names.size());
                    for (std::size_t i = 0; i < names.size(); ++i) weights[i] = to_projection(names[i], arrays.at(i));
                    const auto options = from_dict<Options>(option_values);
                    const Unlocked unlocked;
                    return std::make_unique<Self>(Linear(weights, options, names), 0, false);
                  })
      .def_static("from_shape",
                  [](const Names& names, std::int64_t in, const std::vector<std::int64_t>& outs,
                     const std::string& dtype, const std::string& device, const nb::dict& option_values) {
                    const LinearShape shape{in, outs, detail::parse_enum<DType>("dtype", dtype), Device::parse(device)};
                    const auto options = from_dict<Options>(option_values);
                    const Unlocked unlocked;
                    return std::make_unique<Self>(Linear::from_shape(shape, options, names), 0, false);
                  })
      .def_prop_ro("shape", [](const Self& self) { return std::pair(self.level.shape().in, self.level.shape().outs); })
      .def("release_quantized_weights",
           [](Self& self, int output) { return self.level.release_quantized_weights(output); })
      .def("forward", run_linear);
}

void update_weights(Bound<Layer>& self, const nb::dict& arrays, std::uintptr_t stream) {
  std::vector<WeightUpdate> updates;
  const nb::dict weights = to_dict(self.level.weights());
  for (const auto [key, value] : arrays) {
    const auto name = nb::cast<std::string>(key);
    if (!weights.contains(key)) refuse(name, "this layer has no such weight");
    updates.push_back({nb::cast<const View&>(weights[key]).tensor, Array(value, name).view(), name});
  }
  const Unlocked unlocked;
  self.level.update_weights(updates, to_stream(stream));
}

// The result has its own memory, since Python may move or free the arrays that it was cut from.
HostAdapter part_of(const Bound<Layer>& self, nb::handle targets, std::uintptr_t stream) {
  const Adapter whole = to_adapter(*self.callee.pool, targets);
  const Unlocked unlocked;
  HostAdapter part = self.level.part_of(whole, to_stream(stream));
  std::vector<std::pair<TensorView, TensorView>> copies;  // gate and up may share a view, and must go on doing so
  std::vector<Tensor> storage;
  for (Lora& lora : part.targets) {
    for (TensorView* factor : {&lora.a, &lora.b}) {
      if (!factor->defined()) continue;
      auto known = std::ranges::find(copies, *factor, &std::pair<TensorView, TensorView>::first);
      if (known == copies.end()) {
        const TensorView source = factor->strides[0] == 0 ? factor->slice(0, 0, 1) : *factor;
        storage.emplace_back(source.dtype, source.device, std::span(source.shape).first(source.ndim));
        copy(storage.back(), source, to_stream(stream));
        known = copies.emplace(known, *factor, storage.back());
      }
      *factor = known->second;
    }
  }
  synchronize(self.level.device(), to_stream(stream));
  part.storage = std::move(storage);
  return part;
}

void bind_graphs(nb::module_& module) {
  module.def("capture_id", [](int gpu, std::uintptr_t stream) {
    return detail::capture_id({DeviceKind::kCuda, gpu}, to_stream(stream));
  });
  module.def(
      "wait_for_gpu",
      [](int gpu) {
        detail::synchronize_all({DeviceKind::kCuda, gpu});
      },
      nb::call_guard<Unlocked>());
  module.def("launch_graph", [](nb::handle launch) {
    const Unlocked unlocked;
    launch_graph([launch] {
      const Locked locked;
      call_python(launch);
    });
  });
}

nb::class_<Bound<Layer>> bind_layer(nb::module_& module) {
  using Self = Bound<Layer>;
  return with_backward(bind_level<Layer>(module, "Layer"))
      .def_static("create",
                  [](const nb::dict& config_values, const nb::dict& arrays, const nb::dict& option_values) {
                    const auto config = from_dict<LayerConfig>(config_values);
                    const auto weights = to_weights(arrays);
                    const auto options = from_dict<LayerOptions>(option_values);
                    const Unlocked unlocked;
                    return hold(Layer(config, weights, options));
                  })
      .def_static("read",
                  [](const Path& folder, int index, const nb::dict& option_values) {
                    const auto options = from_dict<LoadOptions>(option_values);
                    const Unlocked unlocked;
                    return hold(Layer::load(folder, index, options));
                  })
      .def_static("check_options", [](const nb::dict& option_values) { from_dict<LoadOptions>(option_values); })
      .def("forward", &Self::run<LayerBatch, &Layer::forward>)
      .def("route", &Self::run<LayerBatch, &Layer::route>)
      .def(
          "prepare_steps",
          [](const Self& self, nb::dict arrays, std::vector<std::int64_t> token_counts, std::uintptr_t stream) {
            return std::make_unique<Steps>(self.level, self.callee, std::move(arrays), std::move(token_counts),
                                           to_stream(stream));
          },
          nb::keep_alive<0, 1>())
      .def("part_of", part_of)
      .def("update_weights", update_weights)
      .def(
          "follow_writes",
          [](Self& self, std::uintptr_t stream) { detail::Copies::follow(self.level, to_stream(stream)); },
          nb::call_guard<Unlocked>())
      .def("weights", [](const Self& self, nb::handle owner) { return to_dict(self.level.weights(), owner); })
      .def_prop_ro("config", [](const Self& self) { return to_dict(self.level.config()); })
      .def_prop_ro("shape",
                   [](const Self& self) {
                     const TensorView& router = self.level.weights().router.weight;
                     return std::pair(router.shape[0], router.shape[1]);
                   })
      .def_prop_ro("bytes", [](const Self& self) { return self.level.bytes(); });
}

}  // namespace
}  // namespace moiety::python

NB_MODULE(_native, module) {
  using namespace moiety::python;
  nb::set_leak_warnings(false);  // a registered back end, and all that it holds, lives as long as the process
  nb::register_exception_translator(translate_error);
  module.attr("__version__") = moiety_version();
  module.def("best_device", [] { return moiety::Device::best().name(); });
  module.def("quantize", quantize_array);
  const nb::class_<moiety::Saved> saved(module, "Saved");
  bind_pool(module);
  bind_graphs(module);
  bind_views(module);
  bind_backends(module);
  bind_parallel(module);
  bind_experts(module);
  bind_linear(module);
  bind_files(module, bind_layer(module));
}
