#pragma once

#include <memory>

#include "backends/cpu/isa.hpp"
#include "core/builtin.hpp"

namespace moiety::cpu {

std::unique_ptr<Runner> make_runner(const Problem& problem, const Isa& isa);

}  // namespace moiety::cpu
