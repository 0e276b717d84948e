// The parts of the reference back end: plain loops that state what every other back end must compute.
#pragma once

#include <memory>

#include "core/builtin.hpp"

namespace moiety::reference {

std::unique_ptr<Runner> make_runner(const Problem& problem);
std::unique_ptr<Differentiable> make_backward(const Problem& problem);
std::unique_ptr<Differentiable> make_backward(const DenseProblem& problem);
std::unique_ptr<Router> make_router(const RouterProblem& problem);

}  // namespace moiety::reference
