// The bindings that read checkpoints and adapters.
#pragma once

#include "bound.hpp"

namespace moiety::python {

void bind_files(nb::module_& module, nb::class_<Bound<Layer>> layer);

}  // namespace moiety::python
