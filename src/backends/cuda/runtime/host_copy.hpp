#pragma once

#include <span>

#include "core/runtime.hpp"

namespace moiety::cuda {

/// The most pinned memory that one copy goes through at a time.
inline constexpr std::int64_t kBounceBufferBytes = 16 << 20;

/// Each transfer has one side on the host and the other on the current device. It waits for `stream`.
void copy_with_host(std::span<const Transfer> transfers, Stream stream);

}  // namespace moiety::cuda
