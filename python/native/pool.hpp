// A layer's adapter pool, for Python.
#pragma once

#include "moiety/adapter.hpp"
#include "views.hpp"

namespace moiety::python {

/// From a HostAdapter, or a dictionary of (a, b, scale) by target. It is valid while `targets` lives.
Adapter to_adapter(const AdapterPool& pool, nb::handle targets);

void bind_pool(nb::module_& module);

}  // namespace moiety::python
