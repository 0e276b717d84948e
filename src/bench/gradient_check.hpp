// No backward is timed before its gradients are known to be right.
#pragma once

#include <functional>

#include "bench/batches.hpp"

namespace moiety::bench {

/// `run` fills `gradients`, whose adapter i is the model's, for the last of the batches. This calls it twice, and
/// checks that every value is finite, and a few tokens' and factors' gradients against plain code. Throws if they are
/// wrong.
void check_gradients(const Model& model, const Batches& batches, const Gradients& gradients,
                     const std::function<void()>& run);

}  // namespace moiety::bench
