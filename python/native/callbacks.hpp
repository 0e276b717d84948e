// Hooks and back ends written in Python.
#pragma once

#include <functional>

#include "moiety/batch.hpp"
#include "views.hpp"

namespace moiety::python {

using Hook = std::function<void(const HookCall&)>;

/// Empty for None. It does not own `function`: the Python layer does, where the garbage collector can see it.
Hook to_hook(nb::handle function);

void bind_backends(nb::module_& module);

}  // namespace moiety::python
