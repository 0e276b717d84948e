// A followed adapter lives in the caller's tensors, in a layout or dtype that kernels cannot read in place, such as
// PEFT's parameters. The pool keeps a copy, and a refresh copies the tensors again, so that calls see what was written
// to them.
#pragma once

#include <span>

#include "core/refresh.hpp"
#include "core/runtime.hpp"

namespace moiety {

/// Throws unless a refresh can make these transfers.
void check_followable(std::span<const Transfer> transfers);
/// Their FollowedFactors, on the device.
Tensor upload_followed(std::span<const Transfer> transfers, Device device, Stream stream);

void refresh_on_host(const Refresh& refresh, int threads);

}  // namespace moiety
