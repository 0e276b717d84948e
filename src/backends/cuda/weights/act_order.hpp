// Act-order: the weights are sorted by group when they are packed, and each batch's rows are reordered to match.
#pragma once

#include <cstdint>
#include <vector>

#include "moiety/config.hpp"

namespace moiety::cuda {

/// [E, `k`]: the input at each sorted position, or kNoColumn past the last. Waits for `stream`.
std::vector<std::uint16_t> sorted_columns(const Projection& projection, std::int64_t k, Stream stream);

/// [E, `inputs` rounded up to 8]: the position of each input in `order`, which has `k` for each expert.
std::vector<std::uint16_t> positions_in(const std::vector<std::uint16_t>& order, std::int64_t k, std::int64_t inputs);

/// One k-tile of `first`, then one of `second`, and so on.
std::vector<std::uint16_t> k_tiles_in_turn(const std::vector<std::uint16_t>& first,
                                           const std::vector<std::uint16_t>& second);

}  // namespace moiety::cuda
