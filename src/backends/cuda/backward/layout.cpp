#include "backends/cuda/backward/layout.hpp"

#include <algorithm>

#include "backends/cuda/backward/factor_jobs.hpp"
#include "backends/cuda/experts/describe.hpp"
#include "backends/cuda/plan/plan.hpp"

namespace moiety::cuda {
namespace {

/// In elements. With this many weights in a launch, the idle SMs at its end hardly matter.
constexpr std::int64_t kMostPlainWeights = 256 << 20;

/// It is about twice the room of the rows, so that shorter chunks can meet a cap on the workspace. But a launch takes
/// whole plan blocks, so it must hold one.
std::int64_t plain_weights_room(const FrozenMatrices& frozen, const ExpertWeights& weights, const ExpertSet& set) {
  if (!frozen.needs_copy()) return 0;
  const std::int64_t expert = frozen.expert_pitch();
  const std::int64_t of_rows = set.rows * (weights.hidden() + 3 * weights.width());
  return std::max(std::min({kMostPlainWeights, 2 * of_rows, set.experts * expert}), set.experts_per_block * expert);
}

GradientBuffers take_buffers(Arena& arena, const Problem& problem, const ExpertWeights& weights, ExpertSet& set) {
  const auto take = [&](std::int64_t width) {
    return Rows{arena.take<std::uint16_t>(set.rows * round_up(width, 8)), round_up(width, 8)};
  };
  GradientBuffers buffers{.hidden = take(weights.width())};
  if (weights.up.weight.defined()) {
    buffers.gate_up = take((weights.gated() ? 2 : 1) * round_up(weights.width(), kTileK));
    buffers.input = take(weights.hidden());
    buffers.weight_shares = arena.take<float>(set.rows * ceil_div(weights.width(), ActivationGradient::kShareFeatures));
  }
  for (int phase = 0; phase < kPhases; ++phase) {
    set.gemms[phase].shrunk = take_shrunk(arena, set.rows, set.gemms[phase]);
    buffers.shrunk_inputs[phase] = take_shrunk(arena, set.rows, set.gemms[phase]);
  }
  const int bins = problem.max_adapters + 1;
  buffers.order = {bins, arena.take<std::uint32_t>(round_up(set.rows, 4)),
                   arena.take<int>(std::int64_t{set.experts} * (bins + 1)), arena.take<float>(set.rows)};
  return buffers;
}

}  // namespace

BackwardLayout lay_out_backward(const Problem& problem, const FrozenWeights& weights, void* workspace,
                                ExpertsParams& params) {
  Arena arena(workspace);
  BackwardLayout layout{};
  layout.live_rows = take_plan(arena, problem, params);
  layout.counters = arena.take<int>(BackwardLayout::kCounters);
  std::int64_t plain = 0;
  std::int64_t partials = 0;
  std::int64_t outputs = 0;
  for (int index = 0; index < kExpertSets; ++index) {
    const ExpertWeights& given = weights_of(problem, index);
    if (!given.defined()) continue;
    ExpertSet& set = params.sets[index];
    layout.buffers[index] = take_buffers(arena, problem, given, set);
    for (const FrozenMatrices& frozen : weights[index]) {
      plain = std::max(plain, plain_weights_room(frozen, given, set));
    }
    if (problem.max_adapters > 0) {
      partials = std::max(partials, partial_sums_room(set.rows, std::max(given.hidden(), given.width())));
    }
    outputs = given.hidden();
  }
  layout.input = take_input(arena, problem, params.tokens);
  layout.output_gradient = take_rows(arena, weights_dtype(problem), problem.device, params.tokens,
                                     problem.config.no_combine ? problem.config.top_k : 1, outputs);
  layout.plain_weights = {arena.take<std::uint16_t>(plain), static_cast<std::size_t>(plain)};
  layout.partial_sums = {arena.take<float>(partials), static_cast<std::size_t>(partials)};
  layout.bytes = arena.used();
  return layout;
}

}  // namespace moiety::cuda
