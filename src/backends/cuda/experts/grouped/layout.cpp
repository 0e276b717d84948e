#include "backends/cuda/experts/grouped/layout.hpp"

#include "backends/cuda/experts/describe.hpp"
#include "backends/cuda/plan/plan.hpp"

namespace moiety::cuda {
namespace {

// Act-order gets room for gate and up in two different orders, since only the weights' values tell whether they differ.
void take_transformed_input(Arena& arena, const Problem& problem, const Projection& gate, const Projection& other,
                            const ExpertSet& set, int input_rows, TransformedInput& transformed) {
  const bool reorders = gate.quantization.group_index.defined() || other.quantization.group_index.defined();
  if (other.quantized() && reorders) {
    transformed.pitch = round_up(other.in(), 2 * kTileK) * (gate.weight.defined() ? 4 : 2);
    transformed.rows = arena.take<std::uint8_t>(std::int64_t{set.rows} * transformed.pitch);
  } else if (problem.fp8_activations && other.quantization.format == WeightFormat::kFp8) {
    transformed.pitch = round_up(other.in(), 16);
    transformed.rows = arena.take<std::uint8_t>(std::int64_t{input_rows} * transformed.pitch);
    transformed.scale_of_row = arena.take<float>(set.rows + kMaxTileRows + 4);  // a tile reads past its last row
  }
}

SetBuffers take_set(Arena& arena, const Problem& problem, const ExpertWeights& weights, int tokens, ExpertSet& set) {
  const auto rows_of = [&](DType dtype, std::int64_t width) {
    return take_rows(arena, dtype, problem.device, tokens, set.top_k, width);
  };
  SetBuffers buffers;
  if (weights.up.weight.defined()) {
    GemmParams& up = set.gemms[kUpPhase];
    up.shrunk = take_shrunk(arena, set.rows, up);
    take_transformed_input(arena, problem, weights.gate, weights.up, set, tokens, up.transformed);
    if (problem.hooked) buffers.gate_up = rows_of(DType::kF32, (weights.gated() ? 2 : 1) * weights.width());
    buffers.activations = rows_of(weights.dtype(), weights.width());
  }
  GemmParams& down = set.gemms[kDownPhase];
  down.shrunk = take_shrunk(arena, set.rows, down);
  take_transformed_input(arena, problem, {}, weights.down, set, set.rows, down.transformed);
  buffers.outputs = rows_of(problem.hooked ? DType::kF32 : weights.dtype(), weights.hidden());
  return buffers;
}

}  // namespace

GroupedLayout lay_out_grouped(const Problem& problem, void* workspace, ExpertsParams& params) {
  Arena arena(workspace);
  GroupedLayout layout{};
  layout.live_rows = take_plan(arena, problem, params);
  for (int index = 0; index < kExpertSets; ++index) {
    const ExpertWeights& weights = weights_of(problem, index);
    if (weights.defined()) layout.buffers[index] = take_set(arena, problem, weights, params.tokens, params.sets[index]);
  }
  layout.input = take_input(arena, problem, params.tokens);
  layout.bytes = arena.used();
  return layout;
}

}  // namespace moiety::cuda
