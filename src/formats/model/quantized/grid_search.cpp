#include "formats/model/quantized/grid_search.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/numeric.hpp"

namespace moiety::formats {
namespace {

constexpr int kGreatestCode = 15;
// For each zero point, the scales that are tried start at the least that keeps the bound, and grow by this fraction.
constexpr int kScales = 6;
constexpr float kGrowth = 0.015F;
constexpr std::size_t kMostGrids = 1 + 3 * kScales;  // the symmetric one, and three zero points

// The order of the sums is fixed, so that every machine picks the same grid.
constexpr std::size_t kLanes = 4;
using Floats [[gnu::vector_size(kLanes * sizeof(float))]] = float;

// Zeros pad the last vector. Every grid holds them exactly.
template <class Visit>
[[gnu::always_inline]] inline void for_each_vector(std::span<const float> values, Visit visit) {
  const auto load = [&](std::size_t first, std::size_t count) {
    Floats vector{};
    std::memcpy(&vector, &values[first], count * sizeof(float));
    return vector;
  };
  const std::size_t whole = values.size() / kLanes * kLanes;
  for (std::size_t first = 0; first < whole; first += kLanes) visit(load(first, kLanes));
  if (whole < values.size()) visit(load(whole, values.size() - whole));
}

Floats lesser(Floats first, Floats second) { return first < second ? first : second; }
Floats greater(Floats first, Floats second) { return first > second ? first : second; }

double squared_error(std::span<const float> values, const Grid& grid) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves no bits for a fraction
  const Floats least = Floats{} - static_cast<float>(grid.zero);
  const Floats most = least + kGreatestCode;
  const float inverse = 1 / grid.scale;
  Floats sum{};  // in steps, so that it cannot overflow
  for_each_vector(values, [&](Floats vector) {
    const Floats steps = vector * inverse;
    const Floats error = lesser(greater(steps + kRounder - kRounder, least), most) - steps;
    sum += error * error;
  });
  return static_cast<double>(sum[0] + sum[1] + sum[2] + sum[3]) * grid.scale * grid.scale;
}

// The least scale with which so many steps come within `bound` of `reach`.
float scale_to_cover(float reach, int steps, float bound) {
  if (reach <= bound) return 0;
  return steps == 0 ? std::numeric_limits<float>::infinity() : (reach - bound) / static_cast<float>(steps);
}

}  // namespace

float scale_as(DType dtype, float least) {
  least = std::max(least, std::numeric_limits<float>::min());
  if (dtype == DType::kF32) return least;
  if (dtype == DType::kBF16) return bits_as<float>((bits_as<std::uint32_t>(least) + 0xFFFF) & 0xFFFF0000);
  std::uint16_t bits = 0;
  store_float(&bits, dtype, 0, least);
  if (load_float(&bits, dtype, 0) < least) ++bits;
  return load_float(&bits, dtype, 0);
}

Grid search_int4_grid(std::span<const float> values, const Grid& symmetric, DType dtype) {
  Floats lows{};
  Floats highs{};
  for_each_vector(values, [&](Floats vector) {
    lows = lesser(lows, vector);
    highs = greater(highs, vector);
  });
  const float below = -std::min({lows[0], lows[1], lows[2], lows[3]});
  const float above = std::max({highs[0], highs[1], highs[2], highs[3]});
  const float bound = std::max(below, above) / kGreatestCode;
  if (bound == 0) return symmetric;

  // Listing the grids first leaves no branch between their sums, so the processor overlaps them.
  std::array<Grid, kMostGrids> grids{symmetric};
  std::size_t count = 1;
  const auto centred = static_cast<int>(std::lround(kGreatestCode * (below / (static_cast<double>(below) + above))));
  for (int zero = std::max(centred - 1, 0); zero <= std::min(centred + 1, kGreatestCode); ++zero) {
    const float least =
        std::max(scale_to_cover(below, zero, bound), scale_to_cover(above, kGreatestCode - zero, bound));
    for (int step = 0; step < kScales; ++step) {
      const float wanted = least * (1 + kGrowth * static_cast<float>(step));
      if (wanted > symmetric.scale) break;  // half a step would pass the bound
      grids[count++] = {scale_as(dtype, wanted), zero};
    }
  }
  std::array<double, kMostGrids> errors{};
  for (std::size_t i = 0; i < count; ++i) errors[i] = squared_error(values, grids[i]);
  return grids[std::min_element(errors.begin(), errors.begin() + count) - errors.begin()];
}

}  // namespace moiety::formats
