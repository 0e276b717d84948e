#include "backends/cuda/experts/describe.hpp"

#include <algorithm>
#include <limits>

#include "core/text.hpp"

namespace moiety::cuda {
namespace {

// Where gate and up lie among the matrices of the up GEMM.
int gate_index(const GemmParams& up) { return up.gate_is_second ? 1 : 0; }
int up_index(const GemmParams& up) { return up.paired && !up.gate_is_second ? 1 : 0; }

void set_matrix(GemmParams& gemm, int index, const Projection& projection) {
  gemm.features = static_cast<int>(projection.out());
  gemm.k = static_cast<int>(projection.in());
  gemm.bias[index] = Strided(projection.bias);
}

void set_factors(ExpertSet& set, const ExpertFactors& factors) {
  if (set.experts == 0) return;
  set.gemms[kDownPhase].factors[0] = factors.down;
  GemmParams& up = set.gemms[kUpPhase];
  if (up.k == 0) return;
  up.factors[up_index(up)] = factors.up;
  if (up.paired) up.factors[gate_index(up)] = factors.gate;
}

Preactivations preactivations_in(const TensorView& kept) {
  if (!kept.defined()) return {};
  return {static_cast<std::uint16_t*>(kept.data), static_cast<int>(kept.strides[2])};
}

}  // namespace

ExpertsParams describe_sizes(const Problem& problem, std::int64_t tokens, int top_k) {
  const int chunks_per_matrix = problem.max_adapters > 0 ? ceil_div(problem.max_rank, kChunkRanks) : 0;
  const int shrinks_per_row = 2 * chunks_per_matrix;  // a shrink may take only one rank chunk
  // Rows and list entries are counted in 32 bits. Such a batch would need hundreds of gigabytes in any case.
  const std::int64_t most_tokens = std::numeric_limits<int>::max() / 16 / (top_k + 1);
  if (tokens > most_tokens / ceil_div(shrinks_per_row + 1, 16)) {
    fail(ErrorCode::kUnsupported, "a batch of {} tokens is too long for one call on the GPU: split it", tokens);
  }

  ExpertsParams params{};
  params.tokens = static_cast<int>(tokens);
  params.shrinks_per_row = shrinks_per_row;
  for (int index = 0; index < kExpertSets; ++index) {
    const ExpertWeights& weights = weights_of(problem, index);
    if (!weights.defined()) continue;
    ExpertSet& set = params.sets[index];
    set.experts = static_cast<int>(weights.experts());
    set.top_k = index == kRouted ? top_k : 1;
    set.rows = params.tokens * set.top_k;
    if (weights.up.weight.defined()) {
      set.gemms[kUpPhase].rank_chunks_per_row = (weights.gated() ? 2 : 1) * chunks_per_matrix;
    }
    set.gemms[kDownPhase].rank_chunks_per_row = chunks_per_matrix;
  }
  return params;
}

void describe_weights(const Problem& problem, const DeviceWeights& weights, ExpertsParams& params) {
  params.activation = problem.config.activation;
  for (int index = 0; index < kExpertSets; ++index) {
    const ExpertWeights& given = weights_of(problem, index);
    if (!given.defined()) continue;
    GemmParams& down = params.sets[index].gemms[kDownPhase];
    weights.describe(index, kDownPhase, down);
    set_matrix(down, 0, given.down);
    if (!given.up.weight.defined()) continue;

    GemmParams& up = params.sets[index].gemms[kUpPhase];
    weights.describe(index, kUpPhase, up);
    up.paired = given.gated();
    up.gate_is_second = weights.gate_is_second(index);
    set_matrix(up, up_index(up), given.up);
    if (up.paired) set_matrix(up, gate_index(up), given.gate);
  }
}

void describe_batch(const Batch& batch, const Fused& fused, ExpertsParams& params) {
  params.routing_weights = Strided(batch.routing.weights);
  params.slots = fused.slots;
  params.faults = fused.faults;
  params.sets[kRouted].lookup = ExpertLookup(batch, params.sets[kRouted].experts);
  set_factors(params.sets[kRouted], fused.routed);
  set_factors(params.sets[kShared], fused.shared);
  params.kept[kRouted] = preactivations_in(fused.routed_preactivations);
  params.kept[kShared] = preactivations_in(fused.shared_preactivations);
}

TensorView take_rows(Arena& arena, DType dtype, Device device, std::int64_t tokens, int top_k, std::int64_t width) {
  const std::int64_t pitch = round_up(width, 8);
  void* data = arena.take<std::byte>(tokens * top_k * pitch * size_of(dtype));
  return {data, dtype, device, 3, {tokens, top_k, width}, {top_k * pitch, pitch, 1}};
}

std::uint16_t* take_shrunk(Arena& arena, int rows, const GemmParams& gemm) {
  // One more than is used, so that there is an address even without a pool.
  return arena.take<std::uint16_t>(std::int64_t{rows} * gemm.rank_chunks_per_row * kChunkRanks + 1);
}

TensorView take_input(Arena& arena, const Problem& problem, std::int64_t tokens) {
  const ExpertWeights& first = problem.routed.defined() ? problem.routed : problem.shared;
  const std::int64_t inputs = first.up.weight.defined() ? first.hidden() : first.width();
  return take_rows(arena, first.dtype(), problem.device, tokens, 1, inputs).select(1, 0);
}

bool can_gather(const TensorView& input, DType dtype) {
  const std::int64_t pitch = input.shape[0] > 1 ? input.strides[0] * size_of(dtype) : 0;
  return input.dtype == dtype && input.strides[1] == 1 && input.shape[1] % 8 == 0 &&
         reinterpret_cast<std::uintptr_t>(input.data) % 16 == 0 && pitch % 16 == 0 && pitch >= 0 &&
         pitch <= std::numeric_limits<std::uint32_t>::max() && pitch * input.shape[0] <= kMostGatheredBytes;
}

void check_gathered_bytes(const ExpertsParams& params) {
  for (const ExpertSet& set : params.sets) {
    for (const GemmParams& gemm : set.gemms) {
      const std::int64_t rows = gemm.input_of_row == set.token_of_row ? params.tokens : set.rows;
      const TransformedInput& transformed = gemm.transformed;
      const std::int64_t transformed_rows = transformed.of_row == nullptr ? set.rows : rows;
      if (std::max(rows * gemm.input_pitch, transformed_rows * transformed.pitch) <= kMostGatheredBytes) continue;
      fail(ErrorCode::kUnsupported, "the rows of {} tokens take more than {} GiB: set max_workspace_bytes below that",
           params.tokens, kMostGatheredBytes >> 30);
    }
  }
}

Combine describe_combine(const Problem& problem, const Call& call, const ExpertsParams& params, const LiveRows& live) {
  const ExpertsConfig& config = problem.config;
  const Batch& batch = call.batch;
  const GemmParams& down = params.sets[problem.routed.defined() ? kRouted : kShared].gemms[kDownPhase];
  const auto terms = [&](int set, const TensorView& weights) {
    return Terms{params.sets[set].gemms[kDownPhase].output, params.sets[set].row_of_pair, Strided(weights)};
  };
  const bool separate = batch.output.ndim == 3;
  return {.tokens = params.tokens,
          .top_k = params.sets[kRouted].top_k,
          .hidden = down.features,
          .row_dtype = down.form == Output::kRaw ? DType::kF32 : weights_dtype(problem),
          .row_pitch = down.output_pitch,
          .terms = {terms(kRouted, config.weight_on_input ? TensorView{} : batch.routing.weights),
                    terms(kShared, batch.shared_weights)},
          .routed_scale = config.routed_scaling_factor,
          .separate = separate,
          .masked = call.fused.masked,
          .live = live,
          .addend = Strided(call.fused.addend),
          .output = Strided(separate ? batch.output.select(1, 0) : batch.output),
          .output_choice_stride = separate ? batch.output.strides[1] : 0};
}

}  // namespace moiety::cuda
