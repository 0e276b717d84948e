#include "backends/cpu/rows.hpp"

#include <type_traits>

namespace moiety::cpu {
namespace {

// Calls convert(dtype, stride) with constants for the common cases, so that the compiler can vectorise them.
template <class Convert>
void specialise(DType dtype, std::int64_t stride, const Convert& convert) {
  using One = std::integral_constant<std::int64_t, 1>;
  if (stride == 1 && dtype == DType::kF32) return convert(std::integral_constant<DType, DType::kF32>(), One());
  if (stride == 1 && dtype == DType::kBF16) return convert(std::integral_constant<DType, DType::kBF16>(), One());
  convert(dtype, stride);
}

}  // namespace

Sums Row::read(std::int64_t column) const {
  Sums sums{};
  const int width = panel_width(column, size_);
  specialise(dtype_, stride_, [&](auto dtype, auto stride) {
    for (int i = 0; i < width; ++i) sums.values[i] = load_float(data_, dtype, offset_ + (column + i) * stride);
  });
  return sums;
}

void Row::write(std::int64_t column, const Sums& sums) const {
  const int width = panel_width(column, size_);
  specialise(dtype_, stride_, [&](auto dtype, auto stride) {
    for (int i = 0; i < width; ++i) store_float(data_, dtype, offset_ + (column + i) * stride, sums.values[i]);
  });
}

void Operands::set(std::int64_t index, const Row& row) const {
  for (std::int64_t column = 0; column < row.size(); column += kPanelWidth) {
    Sums sums = row.read(column);
    set(index, column, row.size(), sums);
  }
}

}  // namespace moiety::cpu
