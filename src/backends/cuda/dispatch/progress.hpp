// Marks around each NCCL transfer, by which the watchdog thread sees whether it is stuck. They are kernels, so they
// also report the transfers of replayed graphs. They are ordinary launches, which overlap neither neighbour.
#pragma once

#include <cstdint>
#include <span>

#include "moiety/communicator.hpp"

namespace moiety::cuda {

/// In pinned memory. The marks write the two counts, and the watchdog reads them.
struct TransferProgress {
  volatile std::uint32_t started;
  volatile std::uint32_t finished;
  // The host writes these, and the marks read them.
  volatile std::uint32_t aborted;
  volatile std::uint32_t released;
};

/// `counters` are two words on the device, at first zero. The comparison of headers sets `halted` if the processes
/// differ. Their messages may then not match, so this holds the transfer back until the host has aborted NCCL and set
/// `released`.
void mark_start(TransferProgress* progress, std::uint32_t* counters, const std::uint32_t* halted, Stream stream);
/// After an abort it fills what was `received` with bytes that are NaN as floats and -1 as ids.
void mark_end(TransferProgress* progress, std::uint32_t* counters, std::span<const Message> received, Stream stream);

}  // namespace moiety::cuda
