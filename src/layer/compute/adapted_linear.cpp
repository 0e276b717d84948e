#include "layer/compute/adapted_linear.hpp"

namespace moiety {

AdaptedLinear::AdaptedLinear(const LayerState& state, const Projection& matrix, Target target,
                             const BuiltinBackend& backend)
    : runner_(state, {}, {}, {.down = matrix}, {.backend = backend.name()}, {.down = target}) {}

void AdaptedLinear::run(const ProductBatch& batch, Workspace workspace, Stream stream) const {
  runner_.run({.input = batch.input, .adapters = batch.adapters, .output = batch.output}, workspace, stream,
              batch.addend);
}

}  // namespace moiety
