#pragma once

#include "moiety/config.hpp"

namespace moiety::cuda {

/// The activation as a kernel of its own, for after a hook: `values` [T, k, 2I or I] in f32 to `activations` [T, k, I].
/// In both, the first two axes are one run of rows.
void launch_activate(const TensorView& values, const TensorView& activations, const Activation& activation,
                     Stream stream);

}  // namespace moiety::cuda
