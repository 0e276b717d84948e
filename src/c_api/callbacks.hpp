// Hooks and back ends written in C.
#pragma once

#include <functional>

#include "moiety/batch.hpp"
#include "moiety/moiety.h"

namespace moiety::c_api {

/// Empty for null.
std::function<void(const HookCall&)> to_hook(moiety_hook hook, void* user, const char* name);

}  // namespace moiety::c_api
