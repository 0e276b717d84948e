// Checks of one projection, in any format.
#pragma once

#include <cstdint>
#include <string_view>

#include "moiety/config.hpp"

namespace moiety {

/// Of a matrix's rows and columns, so that a row's offsets fit 32 bits.
inline constexpr std::int64_t kMaxMatrixSize = 1 << 24;

/// The shape of its weight, and a known format. Afterwards `dtype()` and the sizes can be read.
void check_outline(std::string_view owner, std::string_view part, const Projection& projection, std::int64_t experts,
                   std::int64_t out);

/// `model` gives the dtype and the device that all projections must have. Reads the group index, if there is one.
void check_projection(std::string_view owner, std::string_view part, const Projection& projection,
                      const Projection& model, std::int64_t experts, std::int64_t out, std::int64_t in);

/// The values of the group indexes that these checked weights have.
void check_orders(std::string_view owner, const ExpertWeights& weights, Stream stream);

}  // namespace moiety
