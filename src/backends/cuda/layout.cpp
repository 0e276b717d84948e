#include "backends/cuda/layout.hpp"

#include <algorithm>
#include <limits>

#include "backends/cuda/plan/plan.hpp"
#include "core/arena.hpp"
#include "core/text.hpp"

namespace moiety::cuda {
namespace {

TensorView take_rows(Arena& arena, DType dtype, Device device, std::int64_t tokens, int top_k, std::int64_t width) {
  const std::int64_t pitch = round_up(width, 8);
  void* data = arena.take<std::byte>(tokens * top_k * pitch * size_of(dtype));
  return {data, dtype, device, 3, {tokens, top_k, width}, {top_k * pitch, pitch, 1}};
}

void take_adapter_lists(Arena& arena, int rows, int rank_chunks_per_row, GemmParams& gemm) {
  gemm.rank_chunks_per_row = rank_chunks_per_row;
  gemm.rank_chunks = arena.take<RankChunk>(std::int64_t{rows} * rank_chunks_per_row);
  // One more than is used, so that there is an address even without a pool.
  gemm.shrunk = arena.take<std::uint16_t>(std::int64_t{rows} * rank_chunks_per_row * kChunkRanks + 1);
}

// Act-order has room for gate and up in two orders, since only the weights' values tell whether they are.
void take_transformed_input(Arena& arena, const Problem& problem, const Projection& gate, const Projection& other,
                            const ExpertSet& set, int input_rows, TransformedInput& transformed) {
  const bool reorders = gate.quantization.group_index.defined() || other.quantization.group_index.defined();
  if (other.quantized() && reorders) {
    transformed.pitch = round_up(other.in(), 2 * kTileK) * (gate.weight.defined() ? 4 : 2);
    transformed.rows = arena.take<std::uint8_t>(std::int64_t{set.rows} * transformed.pitch);
  } else if (problem.fp8_activations && other.quantization.format == WeightFormat::kFp8) {
    transformed.pitch = round_up(other.in(), 16);
    transformed.rows = arena.take<std::uint8_t>(std::int64_t{input_rows} * transformed.pitch);
    transformed.scale_of_row = arena.take<float>(set.rows + kMaxTileRows);  // a tile reads past its last row
  }
}

// Every batch has them, so that a workspace also serves any shorter one.
GemvHandoff take_gemv_handoff(Arena& arena, const Problem& problem, int rank_chunks_per_matrix) {
  std::int64_t hidden = 0;
  std::int64_t width = 0;
  for (const ExpertWeights* weights : {&problem.routed, &problem.shared}) {
    if (weights->defined()) hidden = std::max(hidden, weights->hidden()), width = std::max(width, weights->width());
  }
  const std::int64_t pairs = problem.config.top_k + (problem.shared.defined() ? 1 : 0);
  const auto take = [&]<class Value>(PairRows<Value>& rows, std::int64_t values) {
    rows.pitch = static_cast<int>(round_up(values, kGemvPartRows));
    rows.values = arena.take<Value>(pairs * rows.pitch);
  };
  GemvHandoff handoff{};
  take(handoff.sums[kUpPhase], 2 * width);
  take(handoff.shrunk[kUpPhase], std::int64_t{2} * rank_chunks_per_matrix * kChunkRanks);
  const std::size_t before = arena.used();
  take(handoff.activations, width);
  take(handoff.sums[kDownPhase], hidden);
  take(handoff.shrunk[kDownPhase], std::int64_t{rank_chunks_per_matrix} * kChunkRanks);
  handoff.later_chunks = static_cast<int>((arena.used() - before) / 16);
  return handoff;
}

SetBuffers take_set(Arena& arena, const Problem& problem, const ExpertWeights& weights, std::int64_t tokens,
                    int rank_chunks_per_matrix, ExpertSet& set) {
  set.token_of_row = arena.take<int>(set.rows);
  set.row_of_pair = arena.take<int>(set.rows);
  if (problem.hooked) set.pair_of_row = arena.take<int>(set.rows);

  const auto rows_of = [&](DType dtype, std::int64_t width) {
    return take_rows(arena, dtype, problem.device, tokens, set.top_k, width);
  };
  SetBuffers buffers;
  if (weights.up.weight.defined()) {
    const int matrices = weights.gated() ? 2 : 1;
    take_adapter_lists(arena, set.rows, matrices * rank_chunks_per_matrix, set.gemms[kUpPhase]);
    take_transformed_input(arena, problem, weights.gate, weights.up, set, set.rows / set.top_k,
                           set.gemms[kUpPhase].transformed);
    if (problem.hooked) buffers.gate_up = rows_of(DType::kF32, matrices * weights.width());
    buffers.activations = rows_of(weights.dtype(), weights.width());
  }
  take_adapter_lists(arena, set.rows, rank_chunks_per_matrix, set.gemms[kDownPhase]);
  take_transformed_input(arena, problem, {}, weights.down, set, set.rows, set.gemms[kDownPhase].transformed);
  buffers.outputs = rows_of(problem.hooked ? DType::kF32 : weights.dtype(), weights.hidden());
  return buffers;
}

}  // namespace

Layout lay_out(const Problem& problem, std::int64_t tokens, int top_k, void* workspace) {
  const int rank_chunks_per_matrix = problem.max_adapters > 0 ? ceil_div(problem.max_rank, kChunkRanks) : 0;
  const int shrinks_per_row = 2 * rank_chunks_per_matrix;  // a shrink may take only one strip
  // Rows and list entries are counted in 32 bits. Such a batch would need hundreds of gigabytes in any case.
  const std::int64_t most_tokens = std::numeric_limits<int>::max() / 16 / (top_k + 1);
  if (tokens > most_tokens / ceil_div(shrinks_per_row + 1, 16)) {
    fail(ErrorCode::kUnsupported, "a batch of {} tokens is too long for one call on the GPU: split it", tokens);
  }

  Arena arena(workspace);
  Layout layout{};
  ExpertsParams& params = layout.params;
  params.tokens = static_cast<int>(tokens);
  params.shrinks_per_row = shrinks_per_row;
  int tiles = 0;
  int shrinks = 0;
  for (int index = 0; index < kExpertSets; ++index) {
    const ExpertWeights& weights = weights_of(problem, index);
    if (!weights.defined()) continue;
    ExpertSet& set = params.sets[index];
    set.experts = static_cast<int>(weights.experts());
    set.top_k = index == kRouted ? top_k : 1;
    set.rows = params.tokens * set.top_k;
    set.experts_per_block = experts_per_plan_block(set.experts);
    set.first_tile = tiles;
    set.first_shrink = shrinks;
    params.plan.blocks += ceil_div(set.experts, set.experts_per_block);
    tiles += set.experts + set.rows / kMinTileRows;
    shrinks += set.rows * shrinks_per_row;
    if (index == kRouted && problem.config.weight_on_input) set.weight_of_row = arena.take<float>(set.rows);
    layout.buffers[index] = take_set(arena, problem, weights, tokens, rank_chunks_per_matrix, set);
  }

  params.plan.next_work_id = arena.take<int>(kPhases);
  layout.live_rows = arena.take<int>(1);
  params.plan.summaries = arena.take<PlanBlock>(kMaxPlanBlocks);
  params.plan.tiles = arena.take<Tile>(tiles);
  params.plan.progress = arena.take<Progress>(tiles);
  for (Shrink*& list : params.plan.shrinks) list = arena.take<Shrink>(shrinks);
  layout.gemv_handoff = take_gemv_handoff(arena, problem, rank_chunks_per_matrix);

  const ExpertWeights& first = problem.routed.defined() ? problem.routed : problem.shared;
  const std::int64_t inputs = first.up.weight.defined() ? first.hidden() : first.width();
  layout.input = take_rows(arena, first.dtype(), problem.device, tokens, 1, inputs).select(1, 0);
  layout.bytes = arena.used();
  return layout;
}

}  // namespace moiety::cuda
