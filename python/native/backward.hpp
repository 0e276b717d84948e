// The bindings of the backward passes, and of the forwards that save for them.
#pragma once

#include "bound.hpp"

namespace moiety::python {

nb::class_<Bound<Experts>> with_backward(nb::class_<Bound<Experts>> type);
nb::class_<Bound<Layer>> with_backward(nb::class_<Bound<Layer>> type);
nb::class_<Bound<Linear>> with_backward(nb::class_<Bound<Linear>> type);

}  // namespace moiety::python
