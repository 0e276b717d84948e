#include "support/compare.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>

#include "support/tensors.hpp"

namespace moiety::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

double worst_row(const std::vector<float>& actual, const std::vector<float>& expected, std::size_t rows) {
  if (actual.size() != expected.size()) return kInfinity;
  double worst = 0;
  for (std::size_t row = 0; row < rows; ++row) {
    const std::size_t size = expected.size() / rows;
    double error = 0;
    double norm = 0;
    for (std::size_t i = row * size; i < (row + 1) * size; ++i) {
      const double wanted = expected[i];
      error += (actual[i] - wanted) * (actual[i] - wanted);
      norm += wanted * wanted;
    }
    if (!std::isfinite(error)) return kInfinity;
    if (error > 0) worst = std::max(worst, std::sqrt(error / norm));
  }
  return worst;
}

std::vector<float> difference(const TensorView& first, const TensorView& second) {
  std::vector<float> values = values_of(first);
  std::ranges::transform(values, values_of(second), values.begin(), std::minus<>());
  return values;
}

}  // namespace

double token_error(const TensorView& actual, const TensorView& expected) {
  return worst_row(values_of(actual), values_of(expected), expected.shape[0]);
}

double effect_error(const TensorView& actual, const TensorView& actual_base, const TensorView& expected,
                    const TensorView& expected_base) {
  return worst_row(difference(actual, actual_base), difference(expected, expected_base), expected.shape[0]);
}

bool same_bits(const TensorView& first, const TensorView& second) {
  if (first.dtype != second.dtype || shape_of(first) != shape_of(second)) return false;
  Tensors tensors;
  return std::memcmp(tensors.clone(first, first.dtype).data, tensors.clone(second, second.dtype).data,
                     first.elements() * size_of(first.dtype)) == 0;
}

std::vector<std::int64_t> nan_rows(const TensorView& view) {
  const std::vector<float> values = values_of(view);
  std::vector<std::int64_t> rows;
  for (std::int64_t row = 0, size = view.elements() / view.shape[0]; row < view.shape[0]; ++row) {
    const auto begin = values.begin() + row * size;
    if (std::any_of(begin, begin + size, [](float value) { return std::isnan(value); })) rows.push_back(row);
  }
  return rows;
}

bool spoils_only(const TensorView& actual, const TensorView& expected, const std::vector<std::int64_t>& rows) {
  if (nan_rows(actual) != rows) return false;
  const std::vector<float> got = values_of(actual);
  const std::vector<float> wanted = values_of(expected);
  for (std::int64_t row = 0, size = actual.elements() / actual.shape[0]; row < actual.shape[0]; ++row) {
    if (std::ranges::binary_search(rows, row)) continue;
    if (std::memcmp(&got[row * size], &wanted[row * size], size * sizeof(float)) != 0) return false;
  }
  return true;
}

}  // namespace moiety::test
