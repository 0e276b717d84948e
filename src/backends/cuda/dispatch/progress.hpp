// Marks around each transfer. Being kernels, they tell the host of transfers in replayed graphs too.
#pragma once

#include <cstdint>
#include <span>

#include "moiety/communicator.hpp"

namespace moiety::cuda {

/// In pinned memory.
struct TransferProgress {
  volatile std::uint32_t started;
  volatile std::uint32_t finished;
  // The host writes these.
  volatile std::uint32_t aborted;
  volatile std::uint32_t released;
};

/// `counters` are two words on the device, at first zero. Once `halted` is set the ranks' messages may not match, so it
/// holds the transfer back until the host has aborted NCCL and set `released`.
void mark_start(TransferProgress* progress, std::uint32_t* counters, const std::uint32_t* halted, Stream stream);
/// After an abort it fills what was `received` with bytes that are NaN as floats and -1 as ids.
void mark_end(TransferProgress* progress, std::uint32_t* counters, std::span<const Message> received, Stream stream);

}  // namespace moiety::cuda
