#pragma once

#include <memory>

#include "backends/cpu/kernels/kernels.hpp"
#include "core/builtin.hpp"

namespace moiety::cpu {

std::unique_ptr<Router> make_router(const RouterProblem& problem, const Kernels& kernels);

}  // namespace moiety::cpu
