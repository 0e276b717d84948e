#include "backends/cuda/hopper/tile_choice.hpp"

#include <algorithm>
#include <cstdlib>

#include "backends/cuda/hopper/kernels.hpp"
#include "core/text.hpp"

namespace moiety::cuda {

int choose_tile_shape(const Problem& problem, std::int64_t tokens, int sms) {
  const bool routed = problem.routed.defined();
  const ExpertWeights& weights = routed ? problem.routed : problem.shared;
  const std::int64_t pairs = tokens * (routed ? problem.config.top_k : 1);
  const double rows_per_expert = static_cast<double>(pairs) / static_cast<double>(weights.experts());
  const std::int64_t wide_tickets = std::min(pairs, weights.experts()) * ceil_div(2 * weights.width(), 128);
  if (rows_per_expert <= 8 && wide_tickets < 2 * std::int64_t{sms}) return 0;
  if (rows_per_expert <= 16) return 1;
  return rows_per_expert <= 72 ? 2 : 3;
}

std::optional<int> forced_tile_shape() {
  const char* name = std::getenv("MOIETY_CUDA_TILE");
  if (name == nullptr || *name == 0) return std::nullopt;
  std::string known;
  for (int index = 0; index < std::ssize(kTileShapes); ++index) {
    if (kTileShapes[index].name == name) return index;
    known += text("{}{}", index > 0 ? ", " : "", kTileShapes[index].name);
  }
  fail(ErrorCode::kInvalidArgument, "MOIETY_CUDA_TILE: '{}' is not one of {}", name, known);
}

}  // namespace moiety::cuda
