#include "pool.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bound.hpp"

namespace moiety::python {
namespace {

struct Staged {
  std::shared_ptr<detail::StagedAdapter> adapter;
};

/// Reads the arrays with the GIL, and runs `step` on the adapter without it.
auto with_adapter(const AdapterPool& pool, nb::handle targets, auto step) {
  const Adapter adapter = to_adapter(pool, targets);
  const Unlocked unlocked;
  return step(adapter);
}

void check_values(const AdapterPool& pool, nb::handle targets, std::uintptr_t stream) {
  with_adapter(pool, targets,
               [&](const Adapter& adapter) { detail::check_finite_for(pool, adapter, to_stream(stream)); });
}

int load(AdapterPool& pool, nb::handle targets, std::optional<int> id, std::uintptr_t stream) {
  return with_adapter(pool, targets, [&](const Adapter& adapter) {
    if (!id) return pool.load(adapter, to_stream(stream));
    pool.replace(*id, adapter, to_stream(stream));
    return *id;
  });
}

HostAdapter copy_to_host(const AdapterPool& pool, int id, std::uintptr_t stream) {
  const detail::AdapterCopy copy = detail::copy_to_host(pool, id, to_stream(stream));
  return {copy.adapter, {copy.storage}, {}};
}

int attach(AdapterPool& pool, nb::handle targets, int id, std::uintptr_t stream) {
  with_adapter(pool, targets, [&](const Adapter& adapter) { pool.attach(id, adapter, to_stream(stream)); });
  return id;
}

int follow(AdapterPool& pool, nb::handle targets, std::optional<int> id, std::uintptr_t stream) {
  return with_adapter(pool, targets, [&](const Adapter& adapter) {
    return detail::follow_adapter(pool, adapter, id, to_stream(stream));
  });
}

void refresh(AdapterPool& pool, const std::vector<int>& ids, nb::handle expert_ids, nb::handle adapter_ids,
             std::uintptr_t stream) {
  const TensorView experts = expert_ids.is_none() ? TensorView() : Array(expert_ids, "expert_ids").view();
  const TensorView adapters = adapter_ids.is_none() ? TensorView() : Array(adapter_ids, "adapter_ids").view();
  const Unlocked unlocked;
  detail::refresh_adapters(pool, ids, experts, adapters, to_stream(stream));
}

Staged stage(AdapterPool& pool, nb::handle targets, std::uintptr_t stream) {
  return {with_adapter(
      pool, targets, [&](const Adapter& adapter) { return detail::stage_adapter(pool, adapter, to_stream(stream)); })};
}

Staged stage_over(AdapterPool& pool, nb::handle targets, int id, std::uintptr_t stream) {
  return {with_adapter(
      pool, targets, [&](const Adapter& adapter) { return detail::stage_over(pool, id, adapter, to_stream(stream)); })};
}

int commit(const std::vector<std::tuple<AdapterPool*, Staged*, std::uintptr_t>>& entries, std::optional<int> id) {
  std::vector<detail::Commit> commits;
  commits.reserve(entries.size());
  for (const auto& [pool, staged, stream] : entries)
    commits.push_back({pool, staged->adapter.get(), to_stream(stream)});
  const Unlocked unlocked;
  return detail::commit_adapters(commits, id);
}

}  // namespace

Adapter to_adapter(const AdapterPool& pool, nb::handle targets) {
  if (nb::isinstance<HostAdapter>(targets)) return nb::cast<const HostAdapter&>(targets);
  Adapter adapter;
  for (const auto [key, value] : nb::cast<nb::dict>(targets)) {
    const auto name = nb::cast<std::string>(key);
    const Target target = detail::target_named(pool, name);
    const auto factor = [&, lora = value](int index, const std::string& label) {
      const TensorView view = Array(nb::object(lora[index]), label).view();
      return view.ndim == 2 ? view.repeat(0) : view;
    };
    adapter[target] = {factor(0, name + ".a"), factor(1, name + ".b"), nb::cast<float>(value[2])};
  }
  return adapter;
}

// The GIL is released wherever the pool may wait, for a lock too: its holder may be about to run a Python hook.
void bind_pool(nb::module_& module) {
  const nb::call_guard<Unlocked> unlocking;
  const nb::class_<Staged> staged(module, "StagedAdapter");
  nb::class_<AdapterPool>(module, "Pool")
      .def_prop_ro("capacity", &AdapterPool::capacity)
      .def("ids", &AdapterPool::ids, unlocking)
      .def("bytes", &AdapterPool::bytes, unlocking)
      .def("bytes_for",
           [](const AdapterPool& pool, nb::handle targets) {
             return with_adapter(pool, targets, [&](const Adapter& adapter) { return pool.bytes_for(adapter); });
           })
      .def("check_finite", check_values)
      .def("load", load)
      .def("copy_to_host", copy_to_host, unlocking)
      .def("attach", attach)
      .def("follow", follow)
      .def("refresh", refresh, nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg())
      .def("stage", stage)
      .def("stage_over", stage_over)
      .def(
          "unload", [](AdapterPool& pool, int id, std::uintptr_t stream) { pool.unload(id, to_stream(stream)); },
          unlocking);
  module.def("commit_adapters", commit);
}

}  // namespace moiety::python
