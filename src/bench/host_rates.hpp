#pragma once

#include <cstddef>
#include <functional>

#include "bench/floor.hpp"

namespace moiety::bench {

/// A function that pushes other data out of the caches, by reading at most `most_bytes` of its own.
std::function<void()> cache_flush(int threads, std::size_t most_bytes);

/// The processor's read bandwidth, over at most `most_bytes`, and its peak rate of multiply-adds.
Rates measure_host_rates(DType dtype, int threads, std::size_t most_bytes);

}  // namespace moiety::bench
