// Followed adapters: copies in the pool that are made again, on request, from tensors that kernels cannot read in
// place.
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
