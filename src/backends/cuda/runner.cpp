// The launches of one call: plan, experts, combine. Where a kernel must run between up and down (hooks, FP8
// activations, act-order in wide tiles), the experts run a phase at a time.
#include "backends/cuda/runner.hpp"

#include <algorithm>
#include <limits>

#include "backends/cuda/combine/combine.hpp"
#include "backends/cuda/elementwise/activate.hpp"
#include "backends/cuda/elementwise/convert_input.hpp"
#include "backends/cuda/elementwise/transform_input.hpp"
#include "backends/cuda/experts/gemv/work_sizes.hpp"
#include "backends/cuda/experts/grouped/work_sizes.hpp"
#include "backends/cuda/launcher.hpp"
#include "backends/cuda/layout.hpp"
#include "backends/cuda/plan/plan.hpp"
#include "backends/cuda/runtime/api.hpp"
#include "core/builtin.hpp"

namespace moiety::cuda {
namespace {

bool can_gather(const TensorView& input, DType dtype) {
  const std::int64_t pitch = input.shape[0] > 1 ? input.strides[0] * size_of(dtype) : 0;
  return input.dtype == dtype && input.strides[1] == 1 && input.shape[1] % 8 == 0 &&
         reinterpret_cast<std::uintptr_t>(input.data) % 16 == 0 && pitch % 16 == 0 && pitch >= 0 &&
         pitch <= std::numeric_limits<std::uint32_t>::max();
}

void read_from(GemmParams& gemm, const void* rows, std::int64_t pitch, const int* input_of_row) {
  gemm.input = rows;
  gemm.input_pitch = static_cast<std::uint32_t>(pitch * 2);
  gemm.input_of_row = input_of_row;
}

void write_to(GemmParams& gemm, const TensorView& rows) {
  gemm.form = rows.dtype == DType::kF32 ? Output::kRaw : Output::kRows;
  gemm.output = rows.data;
  gemm.output_pitch = rows.strides[1];
}

void set_matrix(GemmParams& gemm, int index, const Projection& projection, const Factors* factors) {
  gemm.features = static_cast<int>(projection.out());
  gemm.k = static_cast<int>(projection.in());
  gemm.bias[index] = Strided(projection.bias);
  gemm.factors[index] = factors;
}

void describe_transform(GemmParams& gemm, DType dtype) {
  TransformedInput& transformed = gemm.transformed;
  transformed.source = dtype;
  if (gemm.packed.order != nullptr) {
    transformed.k = gemm.packed.walked_k_tiles() * kTileK;
    transformed.pitch = transformed.k * 2;
  } else {
    transformed.k = ceil_div(gemm.k, 2);
    transformed.of_row = gemm.input_of_row;
  }
}

/// Lets up write down's reordered operand, so that nothing needs to run between them.
void scatter_activations(ExpertSet& set) {
  GemmParams& up = set.gemms[kUpPhase];
  GemmParams& down = set.gemms[kDownPhase];
  if (up.k == 0 || down.packed.positions == nullptr) return;
  up.scatter = {down.packed.positions, down.transformed.rows, down.transformed.pitch};
  down.transformed.k = down.k;  // nothing writes the padding
}

bool needs_transform_kernel(const ExpertSet& set, Phase phase) {
  const bool scattered = phase == kDownPhase && set.gemms[kUpPhase].scatter.positions != nullptr;
  return set.gemms[phase].transformed.rows != nullptr && !scattered;
}

LiveRows live_rows_of(const Layout& layout) {
  const ExpertSet& routed = layout.params.sets[kRouted];
  return routed.lookup.slab_counts ? LiveRows{layout.live_rows, routed.token_of_row} : LiveRows{};
}

/// Returns whether it launched anything.
bool transform_inputs_of(Phase phase, const Layout& layout, Stream stream) {
  bool launched = false;
  for (const ExpertSet& set : layout.params.sets) {
    if (!needs_transform_kernel(set, phase)) continue;
    launch_transform_input(set, phase, live_rows_of(layout), stream);
    launched = true;
  }
  return launched;
}

class CudaRunner final : public Runner {
 public:
  CudaRunner(const Problem& problem, Engine engine) : problem_(problem), launcher_(problem, engine) {
    prepare_long_plan(static_cast<int>(device_info(problem.device.index).shared_bytes_per_block));
    prepare_short_plan();
    prepare_transform_input();
    if constexpr (is_built_for(9, 0)) {
      if (!launcher_.has_gemv_kernels()) return;
      prepare_gemv(launcher_.gpu().shared_bytes);
      prepare_gemv_finish();
    }
  }

  std::size_t workspace_bytes(std::int64_t tokens) const override {
    return lay_out(problem_, tokens, problem_.config.top_k, nullptr).bytes;
  }
  // Hooks expect a routing.
  std::optional<std::size_t> slab_workspace_bytes(std::int64_t rows) const override {
    if (problem_.hooked || problem_.shared.defined()) return std::nullopt;
    return lay_out(problem_, rows, 1, nullptr).bytes;
  }
  std::size_t copied_bytes() const override { return launcher_.copied_bytes(); }
  void weights_changed(Stream stream) override {
    const DeviceGuard guard(problem_.device.index);
    launcher_.refresh_copies(stream);
  }
  bool release_quantized_weights() override {
    if (problem_.fp8_activations) return false;  // it reads them in place
    launcher_.forget_quantized_sources();
    return true;
  }

  void run(const Call& call) const override {
    const DeviceGuard guard(problem_.device.index);
    const TensorView& given = call.batch.input;
    const int top_k = call.batch.slab_counts.defined() ? 1 : problem_.config.top_k;
    Layout layout = lay_out(problem_, given.shape[0], top_k, call.workspace.data);
    const bool converts = !can_gather(given, layout.input.dtype);
    if (!converts) layout.input = given;
    const auto [pairs, most_rows] = expected_load(problem_, call.batch);
    const TileShape& shape = launcher_.shape_for(problem_, most_rows, pairs);
    describe_params(call, shape, layout);
    if constexpr (is_built_for(9, 0)) {
      if (is_gemv(call, layout.params, pairs) && run_gemv(call, layout, converts)) return;
    }
    launcher_.fit_params(shape, pairs, layout.params);

    if (is_short(layout.params)) {
      layout.params.plan.blocks = kExpertSets;
      launch_short_plan(layout.params, head_start_of(layout.params), call.stream);
    } else {
      launch_long_plan(layout.params, layout.live_rows, call.stream);
    }
    if (converts) launch_convert_input(call.batch, live_rows_of(layout), layout.input, call.stream);
    layout.params.follows_transform = transform_inputs_of(kUpPhase, layout, call.stream);
    if (runs_by_phase(layout.params)) {
      run_by_phase(call, shape, layout);
    } else {
      launcher_.launch(shape, layout.params, call.stream);
    }
    launch_combine(describe_combine(call, layout), call.stream);
  }

 private:
  /// Whether the batch is one token that takes the usual way through both phases. Its kernels divide the GPU evenly
  /// among the choices, which would leave much of it idle where most of them are other ranks'. They give few SMs to
  /// adapters, so high ranks are faster on the experts kernel.
  bool is_gemv(const Call& call, const ExpertsParams& params, std::int64_t expected_pairs) const {
    constexpr int kHighestMeanRank = 64;
    if (params.slots.any() && call.fused.mean_rank > kHighestMeanRank) return false;
    const ExpertSet& routed = params.sets[kRouted];
    const auto has_both_phases = [](const ExpertSet& set) { return set.experts == 0 || set.gemms[kUpPhase].k > 0; };
    return params.tokens == 1 && launcher_.has_gemv_kernels() && !problem_.hooked && !call.fused.masked &&
           call.batch.output.ndim == 2 && routed.experts > 0 && routed.lookup.ids && !routed.lookup.map &&
           expected_pairs == routed.rows && gemv_pairs(params) <= kGemvMaxPairs &&
           std::ranges::all_of(params.sets, has_both_phases);
  }

  /// Returns false, having launched nothing, if the token is too long.
  bool run_gemv(const Call& call, const Layout& layout, bool converts) const {
    const ExpertsParams& params = layout.params;
    const std::optional<GemvLaunch> up = size_gemv(params, kUpPhase, layout.gemv_handoff, launcher_.gpu());
    const std::optional<GemvLaunch> down = size_gemv(params, kDownPhase, layout.gemv_handoff, launcher_.gpu());
    if (!up || !down) return false;
    const WeightMaps maps = launcher_.gemv_maps();
    const DType dtype = layout.input.dtype;
    if (converts) launch_convert_input(call.batch, {}, layout.input, call.stream);
    launch_gemv(params, *up, maps, dtype, call.stream);
    launch_gemv_activate(params, layout.gemv_handoff, dtype, call.stream);
    launch_gemv(params, *down, maps, dtype, call.stream);
    launch_gemv_combine(params, layout.gemv_handoff, describe_combine(call, layout), call.stream);
    return true;
  }

  /// Whether something must happen between up and down.
  bool runs_by_phase(const ExpertsParams& params) const {
    const auto has_transform = [](const ExpertSet& set) { return needs_transform_kernel(set, kDownPhase); };
    return problem_.hooked || std::ranges::any_of(params.sets, has_transform);
  }

  void describe_params(const Call& call, const TileShape& shape, Layout& layout) const {
    ExpertsParams& params = layout.params;
    params.first_phase = kUpPhase;
    params.last_phase = kDownPhase;
    params.activation = problem_.config.activation;
    params.routing_weights = Strided(call.batch.routing.weights);
    params.slots = call.fused.slots;
    params.faults = call.fused.faults;
    params.sets[kRouted].lookup = ExpertLookup(call.batch, params.sets[kRouted].experts);
    for (int set = 0; set < kExpertSets; ++set) {
      if (params.sets[set].experts == 0) continue;
      describe_gemms(set, set == kRouted ? call.fused.routed : call.fused.shared, layout);
      for (int phase = 0; phase < kPhases; ++phase) {
        GemmParams& gemm = params.sets[set].gemms[phase];
        launcher_.describe_weights(set, phase, gemm);
        describe_transform(gemm, layout.input.dtype);
      }
      if (!problem_.hooked && shape.tile_rows <= kMaxScatteredRows) scatter_activations(params.sets[set]);
    }
  }

  void describe_gemms(int index, const ExpertFactors& factors, Layout& layout) const {
    const ExpertWeights& weights = weights_of(problem_, index);
    const SetBuffers& buffers = layout.buffers[index];
    ExpertSet& set = layout.params.sets[index];
    GemmParams& down = set.gemms[kDownPhase];
    set_matrix(down, 0, weights.down, factors.down);
    write_to(down, buffers.outputs);
    if (!weights.up.weight.defined()) {
      return read_from(down, layout.input.data, layout.input.strides[0], set.token_of_row);
    }
    read_from(down, buffers.activations.data, buffers.activations.strides[1], set.pair_of_row);

    down.follows_up = !problem_.hooked;

    GemmParams& up = set.gemms[kUpPhase];
    up.paired = weights.gated();
    up.gate_is_second = launcher_.gate_is_second(index);
    up.scale_of_row = set.weight_of_row;
    set_matrix(up, up.paired && !up.gate_is_second ? 1 : 0, weights.up, factors.up);
    if (up.paired) set_matrix(up, up.gate_is_second ? 1 : 0, weights.gate, factors.gate);
    read_from(up, layout.input.data, layout.input.strides[0], set.token_of_row);
    write_to(up, problem_.hooked ? buffers.gate_up : buffers.activations);
  }

  void run_by_phase(const Call& call, const TileShape& shape, Layout& layout) const {
    const auto run_phase = [&](Phase phase) {
      layout.params.first_phase = layout.params.last_phase = phase;
      launcher_.launch(shape, layout.params, call.stream);
    };
    const TensorView& input = call.batch.input.dtype == DType::kF8E4M3 ? layout.input : call.batch.input;
    run_phase(kUpPhase);
    for (int set = 0; set < kExpertSets; ++set) {
      const SetBuffers& buffers = layout.buffers[set];
      if (!buffers.gate_up.defined()) continue;
      if (call.hooks.after_gate_up) {
        call.hooks.after_gate_up({call.batch, set == kShared, input, buffers.gate_up, call.stream});
      }
      launch_activate(buffers.gate_up, buffers.activations, problem_.config.activation, call.stream);
    }
    // With hooks, no counter says when the activations are ready.
    layout.params.follows_transform = transform_inputs_of(kDownPhase, layout, call.stream) && !problem_.hooked;
    run_phase(kDownPhase);
    for (int set = 0; set < kExpertSets; ++set) {
      const SetBuffers& buffers = layout.buffers[set];
      if (!buffers.outputs.defined() || !call.hooks.after_down) continue;
      const TensorView rows = buffers.activations.defined() ? buffers.activations : input.repeat(1);
      call.hooks.after_down({call.batch, set == kShared, rows, buffers.outputs, call.stream});
    }
  }

  Combine describe_combine(const Call& call, const Layout& layout) const {
    const ExpertsConfig& config = problem_.config;
    const Batch& batch = call.batch;
    const TensorView& rows = layout.buffers[problem_.routed.defined() ? kRouted : kShared].outputs;
    const auto terms = [&](int set, const TensorView& weights) {
      return Terms{layout.buffers[set].outputs.data, layout.params.sets[set].row_of_pair, Strided(weights)};
    };
    const bool separate = batch.output.ndim == 3;
    return {.tokens = layout.params.tokens,
            .top_k = layout.params.sets[kRouted].top_k,
            .hidden = static_cast<int>(rows.shape[2]),
            .row_dtype = rows.dtype,
            .row_pitch = rows.strides[1],
            .terms = {terms(kRouted, config.weight_on_input ? TensorView{} : batch.routing.weights),
                      terms(kShared, batch.shared_weights)},
            .routed_scale = config.routed_scaling_factor,
            .separate = separate,
            .masked = call.fused.masked,
            .live = live_rows_of(layout),
            .addend = Strided(call.fused.addend),
            .output = Strided(separate ? batch.output.select(1, 0) : batch.output),
            .output_choice_stride = separate ? batch.output.strides[1] : 0};
  }

  Problem problem_;
  Launcher launcher_;
};

}  // namespace

std::unique_ptr<Runner> make_runner(const Problem& problem, Engine engine) {
  const DeviceGuard guard(problem.device.index);
  return std::make_unique<CudaRunner>(problem, engine);
}

}  // namespace moiety::cuda
