// Errors are measured for each token, since one figure for a whole tensor can hide a wrong row.
#pragma once

#include <cstdint>
#include <vector>

#include "moiety/tensor.hpp"

namespace moiety::test {

/// What 16-bit weights and activations may cost, against exact arithmetic.
inline constexpr double kTolerance = 0.02;

/// The greatest |actual - expected| / |expected| over the entries of axis 0, in the 2-norm. It is infinite if a value
/// is NaN, or if a row that should be zero is not.
double token_error(const TensorView& actual, const TensorView& expected);

/// `token_error` of an adapter's effect: of `actual - actual_base` against `expected - expected_base`.
double effect_error(const TensorView& actual, const TensorView& actual_base, const TensorView& expected,
                    const TensorView& expected_base);

bool same_bits(const TensorView& first, const TensorView& second);
/// The entries of axis 0 that hold a NaN.
std::vector<std::int64_t> nan_rows(const TensorView& view);
/// Whether exactly `rows` hold a NaN, and all others have the bits of `expected`.
bool spoils_only(const TensorView& actual, const TensorView& expected, const std::vector<std::int64_t>& rows);

}  // namespace moiety::test
