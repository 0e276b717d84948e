// Replaying a CUDA graph that captured a layer, while other threads change that layer.
#pragma once

#include <functional>

#include "moiety/device.hpp"

namespace moiety {

/// cudaGraphLaunch(executable, stream), but never in the middle of another thread's change to an adapter or to weights.
/// A change waits for every replay that has been launched, in whatever way; this also makes a launch wait for a change.
void launch_graph(void* executable, Stream stream = {});
/// The same for a framework's own way to launch, which must not call or change a layer.
void launch_graph(const std::function<void()>& launch);

}  // namespace moiety
