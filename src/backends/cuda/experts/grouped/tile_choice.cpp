#include "backends/cuda/experts/grouped/tile_choice.hpp"

#include <algorithm>

#include "backends/cuda/runtime/api.hpp"
#include "backends/cuda/runtime/variable.hpp"
#include "core/text.hpp"

namespace moiety::cuda {
namespace {

// With two m-tiles, the FP8 mainloop has registers for only one set of scales.
bool shares_scales(const TileShape& shape, const Problem& problem) {
  const auto shares = [&](const Projection* matrix) {
    const std::int64_t rows = matrix->quantization.block_rows;
    return !matrix->quantized() || rows % shape.warpgroup_rows() == 0 || rows >= matrix->out();
  };
  const ExpertWeights& routed = problem.routed;
  const ExpertWeights& shared = problem.shared;
  return std::ranges::all_of(std::array{&routed.gate, &routed.up, &routed.down, &shared.gate, &shared.up, &shared.down},
                             shares);
}

}  // namespace

bool can_run(const TileShape& shape, const Problem& problem, const Gpu& gpu) {
  const Quantized needed = problem.fp8_activations ? Quantized::kTimesFp8Tokens : Quantized::kDequantized;
  if (shape.quantized == Quantized::kTimesFp8Tokens && shape.m_tiles > 1 && !shares_scales(shape, problem))
    return false;
  const bool fits = shape.weight_rows() <= 128 || gpu.shared_bytes > kLeastSharedBytes;
  return !shape.transposed && shape.engine == gpu.engine && fits && (!problem.quantized() || shape.quantized == needed);
}

Load expected_load(const Problem& problem, const Batch& batch) {
  const std::int64_t tokens = batch.input.shape[0];
  const bool slabs = batch.slab_counts.defined();
  const std::int64_t room = slabs ? tokens : tokens * problem.config.top_k;
  if (!slabs && (batch.expected_pairs == 0 || batch.expected_pairs >= room)) return {room, tokens};

  // Without a hint, slabs get the tiles that are never far from the best.
  constexpr std::int64_t kUnknownRows = 64;
  const std::int64_t experts = problem.routed.experts();
  const std::int64_t pairs = std::min(room, batch.expected_pairs > 0 ? batch.expected_pairs : kUnknownRows * experts);
  // A shared expert takes every token. A routed one seldom gets three times the mean.
  if (problem.shared.defined()) return {pairs, tokens};
  return {pairs, std::min(slabs ? tokens / experts : tokens, 3 * ceil_div(pairs, experts))};
}

int choose_tile_shape(const Problem& problem, std::int64_t tokens, std::int64_t pairs, const Gpu& gpu) {
  const bool routed = problem.routed.defined();
  const ExpertWeights& weights = routed ? problem.routed : problem.shared;
  if (!routed) pairs = tokens;
  // A tile should hold all of an expert's rows. The margin is for the experts that get more than the mean.
  const auto holds = [&](int shape) {
    const int rows = kTileShapes[shape].tile_rows;
    return tokens <= rows || pairs <= weights.experts() * (rows * 3 / 4);
  };
  if (gpu.engine == Engine::kPortable) {
    if (holds(kP32x128)) return kP32x128;
    return holds(kP96x128) || !can_run(kTileShapes[kP128x256], problem, gpu) ? kP96x128 : kP128x256;
  }
  if (problem.quantized() && problem.fp8_activations) {
    if (holds(kF32x128)) return kF32x128;
    // The larger tile loads less for each product, but needs several tiles for each expert to be full.
    constexpr int kLongRows = 192;
    return pairs >= weights.experts() * kLongRows && can_run(kTileShapes[kF128x256], problem, gpu) ? kF128x256
                                                                                                   : kF144x128;
  }
  if (problem.quantized()) return holds(kQ32x256) ? kQ32x256 : holds(kQ96x256) ? kQ96x256 : kQ144x256;
  if (tokens <= kTileShapes[k16x128].tile_rows) return k16x128;
  return holds(k128x128) ? k128x128 : k144x256;
}

std::optional<int> forced_tile_shape(const Problem& problem, const Gpu& gpu) {
  const std::string_view name = variable("MOIETY_CUDA_TILE");
  if (name.empty()) return std::nullopt;
  std::string known;
  for (int index = 0; index < std::ssize(kTileShapes); ++index) {
    if (!can_run(kTileShapes[index], problem, gpu)) continue;
    if (kTileShapes[index].name == name) return index;
    known += text("{}{}", known.empty() ? "" : ", ", kTileShapes[index].name);
  }
  fail(ErrorCode::kInvalidArgument, "MOIETY_CUDA_TILE: '{}' is not one of {}", name, known);
}

}  // namespace moiety::cuda
