// Marks around each transfer. Being kernels, they tell the host of transfers in replayed graphs too.
#pragma once

#include <cstdint>
#include <span>

#include "moiety/communicator.hpp"

namespace moiety::cuda {

/// In pinned memory.
struct Progress {
  volatile std::uint32_t started;
  volatile std::uint32_t finished;
  volatile std::uint32_t aborted;  // the host writes it
};

/// `counters` are two words on the device, at first zero.
void mark_start(Progress* progress, std::uint32_t* counters, Stream stream);
/// After an abort it fills what was `received` with bytes that are NaN as floats and -1 as ids.
void mark_end(Progress* progress, std::uint32_t* counters, std::span<const Message> received, Stream stream);

}  // namespace moiety::cuda
