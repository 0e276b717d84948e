// A layer as Python holds it, and what all of its bindings need.
#pragma once

#include <memory>
#include <string_view>
#include <utility>

#include "call.hpp"
#include "moiety/detail/pool.hpp"

namespace moiety::python {

// Messages hold paths, which need not be UTF-8.
inline nb::object decode(std::string_view text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
}

std::size_t workspace_bytes_for(const auto& level, const auto& batch) {
  return level.workspace_bytes(batch.input.shape[0]);
}

inline std::size_t workspace_bytes_for(const Experts& experts, const Batch& batch) {
  const std::int64_t rows = batch.input.shape[0];
  return batch.slab_counts.defined() ? experts.slab_workspace_bytes(rows) : experts.workspace_bytes(rows);
}

template <class Level>
struct Bound {
  Level level;
  Callee callee;

  Bound(Level made, std::int64_t experts, bool no_combine)
      : level(std::move(made)), callee{level.device(), &level.adapters(), experts, no_combine} {
    // A graph must keep the arrays and hooks that the layer borrows too, which only the package can see to.
    detail::leave_graphs_to_caller(*callee.pool);
  }

  template <class AnyBatch, void (Level::*kMethod)(const AnyBatch&, Workspace, Stream) const>
  void run(nb::dict arrays, std::uintptr_t stream) const {
    PythonCall call(callee, std::move(arrays), to_stream(stream));
    const auto batch = call.batch<AnyBatch>();
    const Workspace workspace = call.workspace(workspace_bytes_for(level, batch));
    const Unlocked unlocked;
    (level.*kMethod)(batch, workspace, to_stream(stream));
    call.finish();
  }
};

inline std::unique_ptr<Bound<Layer>> hold(Layer layer) {
  const std::int64_t experts = layer.weights().router.weight.shape[0];
  const bool no_combine = layer.config().experts.no_combine;
  return std::make_unique<Bound<Layer>>(std::move(layer), experts, no_combine);
}

}  // namespace moiety::python
