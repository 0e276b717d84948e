// Random quantised weights, and a plain product with them.
#pragma once

#include <cstdint>
#include <vector>

#include "bench/machine.hpp"

namespace moiety::bench {

/// [experts, out, in] on the machine's device, in tensors that it adds to `memory`. Its products with unit inputs have
/// about unit size.
Projection random_quantized(const Machine& machine, const WeightKind& kind, std::int64_t experts, std::int64_t out,
                            std::int64_t in, std::vector<Tensor>& memory);

/// A `group_index` for such a projection, with a random order for each expert.
Tensor random_group_index(const Machine& machine, const Projection& projection, std::uint32_t seed);

}  // namespace moiety::bench
