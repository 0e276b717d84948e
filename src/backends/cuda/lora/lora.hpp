#pragma once

#include "core/builtin.hpp"

namespace moiety::cuda {

/// One launch on the device of `update.values`, with no workspace.
void add_lora(const LoraUpdate& update);

}  // namespace moiety::cuda
