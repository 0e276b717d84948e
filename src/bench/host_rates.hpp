#pragma once

#include <cstddef>

#include "bench/floor.hpp"

namespace moiety::bench {

/// The processor's read bandwidth, over at most `most_bytes`, and its peak rate of vector multiply-adds.
Rates measure_host_rates(DType dtype, int threads, std::size_t most_bytes);

}  // namespace moiety::bench
