#include "backends/cuda/hopper/tile_choice.hpp"

#include <algorithm>
#include <cstdlib>

#include "backends/cuda/hopper/kernels.hpp"
#include "core/text.hpp"
#include "core/weight_reader.hpp"

namespace moiety::cuda {

namespace {

constexpr std::int64_t kRoomInL2 = 12 << 20;

bool can_run(const TileShape& shape, const Problem& problem) {
  return !problem.quantized() || (shape.record_slices > 0 && shape.fp8_tokens == problem.fp8_activations);
}

}  // namespace

int choose_tile_shape(const Problem& problem, std::int64_t tokens, int sms) {
  const bool routed = problem.routed.defined();
  const ExpertWeights& weights = routed ? problem.routed : problem.shared;
  const std::int64_t pairs = tokens * (routed ? problem.config.top_k : 1);
  // A tile should hold all of an expert's rows, and there should be a few tickets for each SM.
  const bool few_tickets = std::min(pairs, weights.experts()) * ceil_div(2 * weights.width(), 128) < 2 * sms;
  // The margin is for the experts that get more than the mean.
  const auto mostly_holds = [&](int shape) {
    return pairs <= weights.experts() * (kTileShapes[shape].tile_rows * 3 / 4);
  };
  if (problem.quantized()) {
    const bool narrow = tokens <= kTileShapes[kQ32x128].tile_rows || mostly_holds(kQ32x128);
    if (problem.fp8_activations) return narrow ? kF32x128 : kF144x128;
    // Decoding 4-bit weights is the limit, and four warpgroups hide more of its latency than two.
    if (narrow && is_four_bit(weights.down.quantization.format) && pairs > 16 && !few_tickets) return kQ32x256;
    return narrow ? kQ32x128 : mostly_holds(kQ96x128) ? kQ96x128 : kQ144x256;
  }
  if (tokens <= kTileShapes[k16x128].tile_rows) return few_tickets ? k16x64 : k16x128;
  return mostly_holds(k96x128) ? k96x128 : k144x256;
}

void choose_order(const Problem& problem, Job& job) {
  const std::int64_t hidden = (problem.routed.defined() ? problem.routed : problem.shared).hidden();
  const std::int64_t input_bytes = job.tokens * hidden * 2;
  // Shrinking just ahead of the multiplies saves reading the input twice, which matters only if it does not stay in L2.
  job.shrink_lead[kUpPhase] = input_bytes > kRoomInL2 ? 1 : kMaxPlanBlocks;
  job.shrink_lead[kDownPhase] = kMaxPlanBlocks;
  // It pays where memory is the limit, most of all on an H200. With long tiles it costs a little.
  job.streams_weights = job.tile_rows < kTileShapes[k144x256].tile_rows;
}

std::optional<int> forced_tile_shape(const Problem& problem) {
  const char* name = std::getenv("MOIETY_CUDA_TILE");
  if (name == nullptr || *name == 0) return std::nullopt;
  std::string known;
  for (int index = 0; index < std::ssize(kTileShapes); ++index) {
    if (!can_run(kTileShapes[index], problem)) continue;
    if (kTileShapes[index].name == name) return index;
    known += text("{}{}", known.empty() ? "" : ", ", kTileShapes[index].name);
  }
  fail(ErrorCode::kInvalidArgument, "MOIETY_CUDA_TILE: '{}' is not one of {}", name, known);
}

}  // namespace moiety::cuda
