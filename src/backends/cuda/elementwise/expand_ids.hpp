#pragma once

#include <cstdint>

#include "core/expanded_ids.hpp"

namespace moiety::cuda {

void launch_expand_ids(const ExpandedIds& expanded, FaultFlags* faults, Stream stream);

}  // namespace moiety::cuda
