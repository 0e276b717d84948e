// Fully sharded adapters: a rank shrinks with its slice of A, the ranks add up their results, and each expands the sum
// with its slice of B.
#pragma once

#include <functional>
#include <memory>

#include "layer/context.hpp"
#include "moiety/backend.hpp"

namespace moiety {

/// values += scale * B A input, times the routing weights if `weighted`.
using AddLora = std::function<void(const HookCall& call, const Factors* factors, const TensorView& input,
                                   const TensorView& values, bool weighted)>;

/// Adds the routed experts' terms ahead of a call's own hooks. `runner` was prepared for a `problem` with hooks.
std::unique_ptr<Runner> with_sharded_adapters(std::unique_ptr<Runner> runner, const Problem& problem,
                                              const Context& context, AddLora add_lora);

}  // namespace moiety
