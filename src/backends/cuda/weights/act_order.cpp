#include "backends/cuda/weights/act_order.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "backends/cuda/params/experts_params.hpp"

namespace moiety::cuda {

std::vector<std::uint16_t> sorted_columns(const Projection& projection, std::int64_t k, Stream stream) {
  const TensorView& group_index = projection.quantization.group_index;
  const std::int64_t experts = projection.experts();
  const std::int64_t inputs = projection.in();
  std::vector<std::int32_t> groups(experts * inputs);
  if (group_index.defined()) {
    copy(TensorView::contiguous(groups.data(), DType::kI32, {}, {experts, inputs}), group_index, stream);
  }
  std::vector<std::uint16_t> columns(experts * k, kNoColumn);
  for (std::int64_t expert = 0; expert < experts; ++expert) {
    std::uint16_t* first = &columns[expert * k];
    std::iota(first, first + inputs, 0);
    const std::int32_t* group_of = &groups[expert * inputs];
    std::ranges::sort(first, first + inputs, {},
                      [&](std::uint16_t input) { return std::pair(group_of[input], input); });
  }
  return columns;
}

std::vector<std::uint16_t> positions_in(const std::vector<std::uint16_t>& order, std::int64_t k, std::int64_t inputs) {
  const std::int64_t pitch = round_up(inputs, 8);
  std::vector<std::uint16_t> positions(std::ssize(order) / k * pitch);
  for (std::int64_t expert = 0; expert * k < std::ssize(order); ++expert) {
    for (std::int64_t at = 0; at < pitch; ++at) {
      positions[expert * pitch + (at < inputs ? order[expert * k + at] : at)] = static_cast<std::uint16_t>(at);
    }
  }
  return positions;
}

std::vector<std::uint16_t> k_tiles_in_turn(const std::vector<std::uint16_t>& first,
                                           const std::vector<std::uint16_t>& second) {
  std::vector<std::uint16_t> both;
  for (std::size_t at = 0; at < first.size(); at += kTileK) {
    for (const auto* order : {&first, &second}) both.insert(both.end(), &(*order)[at], &(*order)[at] + kTileK);
  }
  return both;
}

}  // namespace moiety::cuda
