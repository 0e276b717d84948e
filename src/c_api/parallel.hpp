#pragma once

#include "moiety/moiety.h"
#include "moiety/parallel.hpp"

namespace moiety::c_api {

/// Null stands for one rank.
ParallelOptions from_c(const moiety_parallel* given);

}  // namespace moiety::c_api
