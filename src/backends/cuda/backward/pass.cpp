#include "backends/cuda/backward/pass.hpp"

#include "backends/cuda/backward/factor_jobs.hpp"
#include "backends/cuda/elementwise/convert_input.hpp"
#include "backends/cuda/experts/describe.hpp"
#include "backends/cuda/plan/launches.hpp"
#include "backends/cuda/plan/plan.hpp"
#include "backends/cuda/runtime/api.hpp"
#include "core/runtime.hpp"

namespace moiety::cuda {
namespace {

void read_rows(GemmParams& gemm, const Rows& rows, const int* input_of_row) {
  gemm.input = rows.data;
  gemm.input_pitch = static_cast<std::uint32_t>(rows.pitch * 2);
  gemm.input_of_row = input_of_row;
}

/// `tensor` is [T, n] or [T, k, n]. Where the kernels cannot read it in place, it is copied to `room`.
Rows readable_rows(const TensorView& tensor, const TensorView& room, Stream stream) {
  const auto rows_of = [](const TensorView& view) {
    return Rows{static_cast<std::uint16_t*>(view.data),
                view.shape[0] > 1 || view.ndim > 2 ? view.strides[view.ndim - 2] : 0};
  };
  if (tensor.ndim == 2 && can_gather(tensor, room.dtype)) return rows_of(tensor);
  if (tensor.ndim == 2) {
    launch_convert_input({.input = tensor}, {}, room, stream);
  } else {
    copy(room, tensor, stream);
  }
  return rows_of(room);
}

/// One call. Its `params_` describe the transposed GEMMs, with gate as the first matrix.
class BackwardSteps {
 public:
  BackwardSteps(const Problem& problem, const BackwardProducts& products, const BackwardCall& call,
                const FrozenWeights& weights)
      : problem_(problem),
        products_(products),
        call_(call),
        weights_(weights),
        dtype_(weights_dtype(problem)),
        params_(describe_sizes(problem, call.batch.input.shape[0], problem.config.top_k)),
        layout_(lay_out_backward(problem, weights, call.workspace.data, params_)) {}

  void run() {
    const bool separate = problem_.config.no_combine;
    output_gradient_ = readable_rows(
        call_.output_gradient, separate ? layout_.output_gradient : layout_.output_gradient.select(1, 0), call_.stream);
    if (wants_factors() || problem_.config.weight_on_input) {
      input_ = readable_rows(call_.batch.input, layout_.input, call_.stream);
    }
    runtime_of(problem_.device).fill(layout_.counters, 0, BackwardLayout::kCounters * sizeof(int), call_.stream);
    plan();
    for_each_set(&BackwardSteps::differentiate);
    if (call_.input_gradient.defined()) combine();
    if (wants_factors()) shrink_inputs();
    if (problem_.config.weight_on_input) weigh_inputs();
    if (wants_factors()) for_each_set(&BackwardSteps::sum_factors);
  }

 private:
  bool wants_factors() const { return !call_.factors.empty(); }
  bool has_up(int set) const { return weights_[set][kUpPhase].count > 0; }
  int padded_width(int set) const { return round_up(weights_[set][kUpPhase].out, kTileK); }
  const int* output_of_row(int set) const {
    return problem_.config.no_combine ? params_.sets[set].pair_of_row : params_.sets[set].token_of_row;
  }
  void for_each_set(void (BackwardSteps::*step)(ExpertSetIndex)) {
    for (const ExpertSetIndex set : {kShared, kRouted}) {
      if (params_.sets[set].experts > 0) (this->*step)(set);
    }
  }

  void describe_gemms(ExpertSetIndex index) {
    ExpertSet& set = params_.sets[index];
    const GradientBuffers& buffers = layout_.buffers[index];
    set.weight_of_row = nullptr;
    for (int phase = 0; phase < kPhases; ++phase) {
      const FrozenMatrices& frozen = weights_[index][phase];
      GemmParams& gemm = set.gemms[phase];
      const Rows& output = phase == kUpPhase ? buffers.input : buffers.hidden;
      gemm.k = frozen.count == 2 ? 2 * round_up(frozen.out, kTileK) : frozen.out;
      gemm.features = frozen.in;
      gemm.paired = frozen.count == 2;
      gemm.output = output.data;
      gemm.output_pitch = output.pitch;
    }
    if (has_up(index)) set.gemms[kDownPhase].scale_of_row = buffers.order.weight_of_row;
    read_rows(set.gemms[kDownPhase], output_gradient_, output_of_row(index));
    read_rows(set.gemms[kUpPhase], buffers.gate_up, nullptr);
  }

  /// Only the plan takes gate and up as `paired`, for their rank chunks. To the transposed GEMM they are one long K.
  void plan() {
    for_each_set(&BackwardSteps::describe_gemms);
    describe_batch(call_.batch, call_.fused, params_);
    params_.activation = problem_.config.activation;
    check_gathered_bytes(params_);
    ExpertsParams paired = params_;
    for (ExpertSet& set : params_.sets) set.gemms[kUpPhase].paired = false;
    products_.fit_params(params_);
    paired.tile_rows = params_.tile_rows;
    paired.rank_chunks_per_shrink = params_.rank_chunks_per_shrink;
    paired.rows_per_shrink = params_.rows_per_shrink;
    launch_long_plan(paired, layout_.live_rows, call_.stream);
    for_each_set(&BackwardSteps::order_rows);
  }

  bool weighs_input(int set) const { return set == kRouted && problem_.config.weight_on_input; }
  float scale_of(int set) const { return set == kRouted ? problem_.config.routed_scaling_factor : 1; }

  void order_rows(ExpertSetIndex set) {
    launch_order_rows(params_.sets[set], params_.slots, weighs_input(set) ? Strided() : pairs_of(set).weights,
                      scale_of(set), params_.faults, layout_.buffers[set].order, call_.stream);
  }

  Pairs pairs_of(int index) const {
    const ExpertSet& set = params_.sets[index];
    const bool routed = index == kRouted;
    return {.dtype = dtype_,
            .count = set.rows,
            .top_k = set.top_k,
            .row_of_pair = set.row_of_pair,
            .weights = Strided(routed ? call_.batch.routing.weights : call_.batch.shared_weights),
            .weights_gradient = Strided(routed ? call_.routing_gradient : call_.shared_weights_gradient)};
  }

  /// Empty if the set has only down.
  ActivationGradient activation_gradient(int set) const {
    if (!has_up(set)) return {};
    return {.kept = params_.kept[set],
            .gated = weights_[set][kUpPhase].count == 2,
            .padded_width = padded_width(set),
            .gate_up = layout_.buffers[set].gate_up.data,
            .shares = layout_.buffers[set].weight_shares};
  }

  void differentiate(ExpertSetIndex set) {
    const bool wants_input = call_.input_gradient.defined() || (weighs_input(set) && call_.routing_gradient.defined());
    const auto run_transposed = [&](Phase phase, bool multiplies) {
      if (!multiplies && !wants_factors()) return;
      params_.activation_gradient = phase == kDownPhase ? activation_gradient(set) : ActivationGradient{};
      products_.run_transposed(params_, set, phase, weights_[set][phase], layout_, multiplies, call_.stream);
    };
    run_transposed(kDownPhase, wants_input || has_up(set));
    if (!has_up(set)) return;
    if (!weighs_input(set) && pairs_of(set).weights_gradient) weigh_outputs(set);
    run_transposed(kUpPhase, wants_input);
  }

  void weigh_outputs(int set) const {
    launch_output_weight_gradient({.pairs = pairs_of(set),
                                   .scale = scale_of(set),
                                   .activation = activation_gradient(set),
                                   .down_bias = Strided(weights_of(problem_, set).down.bias),
                                   .experts = params_.sets[set].lookup,
                                   .output_gradient = output_gradient_,
                                   .pairs_per_output = problem_.config.no_combine ? 1 : params_.sets[set].top_k,
                                   .outputs = weights_[set][kDownPhase].out},
                                  call_.stream);
  }

  void combine() const {
    const int first = problem_.routed.defined() ? kRouted : kShared;
    const Phase phase = has_up(first) ? kUpPhase : kDownPhase;
    const GemmParams& gemm = params_.sets[first].gemms[phase];
    const auto terms = [&](int set, const TensorView& weights) {
      return Terms{params_.sets[set].gemms[phase].output, params_.sets[set].row_of_pair, Strided(weights)};
    };
    launch_combine(
        {.tokens = params_.tokens,
         .top_k = params_.sets[kRouted].top_k,
         .hidden = gemm.features,
         .row_dtype = dtype_,
         .row_pitch = gemm.output_pitch,
         .terms = {terms(kRouted, problem_.config.weight_on_input ? call_.batch.routing.weights : TensorView()),
                   terms(kShared, {})},
         .routed_scale = 1,
         .addend = Strided(call_.fused.addend),
         .output = Strided(call_.input_gradient)},
        call_.stream);
  }

  /// What the forward's GEMM multiplied, with each row's place in it.
  std::pair<Rows, const int*> forward_input(int set, int phase) const {
    if (phase == kDownPhase && has_up(set)) return {layout_.buffers[set].hidden, nullptr};
    return {input_, params_.sets[set].token_of_row};
  }

  void shrink_inputs() const {
    ExpertsParams params = params_;
    for (int set = 0; set < kExpertSets; ++set) {
      for (int phase = 0; phase < kPhases; ++phase) {
        GemmParams& gemm = params.sets[set].gemms[phase];
        const auto [rows, of_row] = forward_input(set, phase);
        read_rows(gemm, rows, of_row);
        gemm.k = weights_[set][phase].in;
        gemm.shrunk = layout_.buffers[set].shrunk_inputs[phase];
      }
    }
    check_gathered_bytes(params);
    products_.run_shrinks(params, call_.stream);
  }

  void weigh_inputs() const {
    const GemmParams& up = params_.sets[kRouted].gemms[kUpPhase];
    const GradientBuffers& buffers = layout_.buffers[kRouted];
    launch_input_weight_gradient({.pairs = pairs_of(kRouted),
                                  .inputs = up.features,
                                  .input = input_,
                                  .input_gradient = buffers.input,
                                  .shrunk = {static_cast<std::uint16_t*>(up.shrunk), buffers.shrunk_inputs[kUpPhase]},
                                  .planes = wants_factors() ? up.rank_chunks_per_row : 0},
                                 call_.stream);
  }

  void sum_factors(ExpertSetIndex index) {
    const ExpertSet& set = params_.sets[index];
    const GradientBuffers& buffers = layout_.buffers[index];
    const auto rows_of = [&](Phase phase, const Rows& wide, const int* of_row, int features, const void* shrunk) {
      const GemmParams& gemm = set.gemms[phase];
      return FactorRows{wide,
                        of_row,
                        features,
                        gemm.rank_chunks_per_row / 2,
                        static_cast<const std::uint16_t*>(shrunk),
                        {gemm.factors[0], gemm.factors[1]}};
    };
    const auto of_a = [&](Phase phase) {
      const auto [wide, of_row] = forward_input(index, phase);
      return rows_of(phase, wide, of_row, weights_[index][phase].in, set.gemms[phase].shrunk);
    };
    const auto of_b = [&](Phase phase, const Rows& wide, const int* of_row) {
      return rows_of(phase, wide, of_row, weights_[index][phase].out, buffers.shrunk_inputs[phase]);
    };
    FactorLaunch launch{.dtype = dtype_,
                        .experts = set.experts,
                        .set_rows = set.rows,
                        .bins = buffers.order.bins,
                        .first_rows = buffers.order.first_rows,
                        .slots = params_.slots,
                        .accumulates = call_.accumulates};
    launch.rows[kDownA] = of_a(kDownPhase);
    launch.rows[kDownB] = of_b(kDownPhase, output_gradient_, output_of_row(index));
    launch.rows[kGateUpA] = of_a(kUpPhase);
    launch.rows[kFirstB] = of_b(kUpPhase, buffers.gate_up, nullptr);
    launch.rows[kSecondB] =
        of_b(kUpPhase, {buffers.gate_up.data + padded_width(index), buffers.gate_up.pitch}, nullptr);
    launch_factor_jobs(launch, call_.factors, index, layout_.partial_sums, call_.stream);
  }

  const Problem& problem_;
  const BackwardProducts& products_;
  const BackwardCall& call_;
  const FrozenWeights& weights_;
  const DType dtype_;
  ExpertsParams params_;
  const BackwardLayout layout_;
  Rows output_gradient_{};
  Rows input_{};
};

}  // namespace

BackwardPass::BackwardPass(const Problem& problem, const Gpu& gpu) : problem_(problem), products_(problem, gpu) {
  prepare_plan(problem.device.index);
  prepare_factor_gradients(weights_dtype(problem));
}

std::size_t BackwardPass::workspace_bytes(std::int64_t tokens, const FrozenWeights& weights) const {
  ExpertsParams params = describe_sizes(problem_, tokens, problem_.config.top_k);
  return lay_out_backward(problem_, weights, nullptr, params).bytes;
}

void BackwardPass::run(const BackwardCall& call, const FrozenWeights& weights) const {
  const DeviceGuard guard(problem_.device.index);
  BackwardSteps(problem_, products_, call, weights).run();
}

}  // namespace moiety::cuda
