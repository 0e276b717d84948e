#pragma once

#include <cstddef>
#include <functional>

#include "bench/machine.hpp"

namespace moiety::bench {

/// A function that pushes other data out of the caches, by reading at most `most_bytes` of its own.
std::function<void()> cache_flush(int threads, std::size_t most_bytes);

/// For the processor's read bandwidth, over at most `most_bytes`, and its peak rate of multiply-adds.
RateTimers host_rate_timers(DType dtype, int threads, std::size_t most_bytes);

}  // namespace moiety::bench
