#pragma once

#include "moiety/layer.hpp"
#include "moiety/moiety.h"

namespace moiety::c_api {

/// Null stands for the defaults.
LoadOptions from_c(const moiety_options* given);

}  // namespace moiety::c_api
