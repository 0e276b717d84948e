#pragma once

#include <cstdint>

#include "core/spelling.hpp"

namespace moiety::cuda {

void launch_spell_out(const Spelling& spelling, FaultFlags* faults, Stream stream);

}  // namespace moiety::cuda
