// Nothing is timed before its result is known to be right.
#pragma once

#include <cstddef>
#include <functional>

#include "bench/batches.hpp"

namespace moiety::bench {

using Forward = std::function<void(const Batch&, Workspace, Stream)>;

/// Records `forward` over all the batches, replays it once on poisoned memory and checks what it wrote: that every
/// value is finite, and a few tokens' outputs and adapter effects against plain code. Throws if they are wrong.
/// The timer gives the time for one batch.
Timer checked_timer(const Model& model, const Batches& batches, std::size_t workspace_bytes, const Forward& forward);
Timer checked_timer(const Model& model, const Batches& batches, const Experts& experts);
/// A cheaper check, for batches whose output is already right: that `experts` give a few tokens the same bits again.
/// `first_us` receives the time for one batch in the checked replay.
Timer same_bits_timer(const Model& model, const Batches& batches, const Experts& experts, double* first_us = nullptr);

}  // namespace moiety::bench
