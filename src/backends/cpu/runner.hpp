#pragma once

#include <memory>

#include "backends/cpu/kernels/kernels.hpp"
#include "core/builtin.hpp"

namespace moiety::cpu {

std::unique_ptr<Runner> make_runner(const Problem& problem, const Kernels& kernels);

}  // namespace moiety::cpu
