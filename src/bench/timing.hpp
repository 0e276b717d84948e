#pragma once

#include <functional>
#include <span>
#include <vector>

#include "bench/machine.hpp"

namespace moiety::bench {

double median(std::vector<double> values);

/// Times `work` by the host's clock.
Timer wall_timer(std::function<void()> work);

/// Each timer's median over `rounds` rounds. The timers take turns, forwards and then backwards, so that a drift of
/// the clock rate treats them alike. Slow work gets fewer rounds.
std::vector<double> interleaved_medians(std::span<const Timer> timers, int rounds);

}  // namespace moiety::bench
