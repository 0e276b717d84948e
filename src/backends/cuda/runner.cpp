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

void read_from(Product& product, const void* rows, std::int64_t pitch, const int* input_of_row) {
  product.input = rows;
  product.input_pitch = static_cast<std::uint32_t>(pitch * 2);
  product.input_of_row = input_of_row;
}

void write_to(Product& product, const TensorView& rows) {
  product.form = rows.dtype == DType::kF32 ? Output::kRaw : Output::kRows;
  product.output = rows.data;
  product.output_pitch = rows.strides[1];
}

void set_matrix(Product& product, int index, const Projection& projection, const Factors* factors) {
  product.features = static_cast<int>(projection.out());
  product.depth = static_cast<int>(projection.in());
  product.bias[index] = Strided(projection.bias);
  product.factors[index] = factors;
}

void describe_operand(Product& product, DType dtype) {
  Operand& operand = product.operand;
  operand.source = dtype;
  if (product.records.order != nullptr) {
    operand.depth = product.records.walked_slices() * kSliceDepth;
    operand.pitch = operand.depth * 2;
  } else {
    operand.depth = ceil_div(product.depth, 2);
    operand.of_row = product.input_of_row;
  }
}

/// Lets up write down's reordered operand, so that nothing needs to run between them.
void scatter_activations(Bank& bank) {
  Product& up = bank.products[kUpPhase];
  Product& down = bank.products[kDownPhase];
  if (up.depth == 0 || down.records.positions == nullptr) return;
  up.scatter = {down.records.positions, down.operand.rows, down.operand.pitch};
  down.operand.depth = down.depth;  // nothing writes the padding
}

bool needs_operand_kernel(const Bank& bank, Phase phase) {
  const bool scattered = phase == kDownPhase && bank.products[kUpPhase].scatter.positions != nullptr;
  return bank.products[phase].operand.rows != nullptr && !scattered;
}

LiveRows live_rows_of(const Layout& layout) {
  const Bank& routed = layout.job.banks[kRouted];
  return routed.lookup.slab_counts ? LiveRows{layout.live_rows, routed.token_of_row} : LiveRows{};
}

/// Returns whether it launched anything.
bool prepare_operands_of(Phase phase, const Layout& layout, Stream stream) {
  bool launched = false;
  for (const Bank& bank : layout.job.banks) {
    if (!needs_operand_kernel(bank, phase)) continue;
    launch_operand(bank, phase, live_rows_of(layout), stream);
    launched = true;
  }
  return launched;
}

class CudaRunner final : public Runner {
 public:
  CudaRunner(const Problem& problem, Engine engine) : problem_(problem), launcher_(problem, engine) {
    prepare_long_plan(static_cast<int>(device_info(problem.device.index).shared_bytes_per_block));
    prepare_short_plan();
    prepare_operands();
    if constexpr (is_built_for(9, 0)) {
      if (!launcher_.has_lone_kernels()) return;
      prepare_lone_products(launcher_.gpu().shared_bytes);
      prepare_lone_finish();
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
    describe_job(call, shape, layout);
    if constexpr (is_built_for(9, 0)) {
      if (is_lone(call, layout.job, pairs) && run_lone(call, layout, converts)) return;
    }
    launcher_.fit_job(shape, pairs, layout.job);

    if (is_short(layout.job)) {
      layout.job.plan.blocks = kBanks;
      launch_short_plan(layout.job, head_start_of(layout.job), call.stream);
    } else {
      launch_long_plan(layout.job, layout.live_rows, call.stream);
    }
    if (converts) launch_convert_input(call.batch, live_rows_of(layout), layout.input, call.stream);
    layout.job.follows_operands = prepare_operands_of(kUpPhase, layout, call.stream);
    if (runs_by_phase(layout.job)) {
      run_by_phase(call, shape, layout);
    } else {
      launcher_.launch(shape, layout.job, call.stream);
    }
    launch_combine(describe_combine(call, layout), call.stream);
  }

 private:
  /// Whether the batch is one token that takes the usual way through both phases. Its kernels divide the GPU evenly
  /// among the choices, which would leave much of it idle where most of them are other ranks'. They give few SMs to
  /// adapters, so high ranks are faster on the experts kernel.
  bool is_lone(const Call& call, const Job& job, std::int64_t expected_pairs) const {
    constexpr int kHighestMeanRank = 64;
    if (job.slots.any() && call.fused.mean_rank > kHighestMeanRank) return false;
    const Bank& routed = job.banks[kRouted];
    const auto has_both_phases = [](const Bank& bank) {
      return bank.experts == 0 || bank.products[kUpPhase].depth > 0;
    };
    return job.tokens == 1 && launcher_.has_lone_kernels() && !problem_.hooked && !call.fused.masked &&
           call.batch.output.ndim == 2 && routed.experts > 0 && routed.lookup.ids && !routed.lookup.map &&
           expected_pairs == routed.rows && lone_pairs(job) <= kLoneMostPairs &&
           std::ranges::all_of(job.banks, has_both_phases);
  }

  /// Returns false, having launched nothing, if the token is too long.
  bool run_lone(const Call& call, const Layout& layout, bool converts) const {
    const Job& job = layout.job;
    const std::optional<LoneProducts> up = size_lone_products(job, kUpPhase, layout.lone_mail, launcher_.gpu());
    const std::optional<LoneProducts> down = size_lone_products(job, kDownPhase, layout.lone_mail, launcher_.gpu());
    if (!up || !down) return false;
    const WeightMaps maps = launcher_.lone_maps();
    const DType dtype = layout.input.dtype;
    if (converts) launch_convert_input(call.batch, {}, layout.input, call.stream);
    launch_lone_products(job, *up, maps, dtype, call.stream);
    launch_lone_activate(job, layout.lone_mail, dtype, call.stream);
    launch_lone_products(job, *down, maps, dtype, call.stream);
    launch_lone_combine(job, layout.lone_mail, describe_combine(call, layout), call.stream);
    return true;
  }

  /// Whether something must happen between up and down.
  bool runs_by_phase(const Job& job) const {
    const auto has_operand = [](const Bank& bank) { return needs_operand_kernel(bank, kDownPhase); };
    return problem_.hooked || std::ranges::any_of(job.banks, has_operand);
  }

  void describe_job(const Call& call, const TileShape& shape, Layout& layout) const {
    Job& job = layout.job;
    job.first_phase = kUpPhase;
    job.last_phase = kDownPhase;
    job.activation = problem_.config.activation;
    job.routing_weights = Strided(call.batch.routing.weights);
    job.slots = call.fused.slots;
    job.faults = call.fused.faults;
    job.banks[kRouted].lookup = ExpertLookup(call.batch, job.banks[kRouted].experts);
    for (int bank = 0; bank < kBanks; ++bank) {
      if (job.banks[bank].experts == 0) continue;
      describe_products(bank, bank == kRouted ? call.fused.routed : call.fused.shared, layout);
      for (int phase = 0; phase < kPhases; ++phase) {
        Product& product = job.banks[bank].products[phase];
        launcher_.describe_weights(bank, phase, product);
        describe_operand(product, layout.input.dtype);
      }
      if (!problem_.hooked && shape.tile_rows <= kMostScatteredRows) scatter_activations(job.banks[bank]);
    }
  }

  void describe_products(int index, const ExpertFactors& factors, Layout& layout) const {
    const ExpertWeights& weights = weights_of(problem_, index);
    const BankBuffers& buffers = layout.buffers[index];
    Bank& bank = layout.job.banks[index];
    Product& down = bank.products[kDownPhase];
    set_matrix(down, 0, weights.down, factors.down);
    write_to(down, buffers.outputs);
    if (!weights.up.weight.defined()) {
      return read_from(down, layout.input.data, layout.input.strides[0], bank.token_of_row);
    }
    read_from(down, buffers.activations.data, buffers.activations.strides[1], bank.pair_of_row);

    down.follows_up = !problem_.hooked;

    Product& up = bank.products[kUpPhase];
    up.paired = weights.gated();
    up.gate_is_second = launcher_.gate_is_second(index);
    up.scale_of_row = bank.weight_of_row;
    set_matrix(up, up.paired && !up.gate_is_second ? 1 : 0, weights.up, factors.up);
    if (up.paired) set_matrix(up, up.gate_is_second ? 1 : 0, weights.gate, factors.gate);
    read_from(up, layout.input.data, layout.input.strides[0], bank.token_of_row);
    write_to(up, problem_.hooked ? buffers.gate_up : buffers.activations);
  }

  void run_by_phase(const Call& call, const TileShape& shape, Layout& layout) const {
    const auto run_phase = [&](Phase phase) {
      layout.job.first_phase = layout.job.last_phase = phase;
      launcher_.launch(shape, layout.job, call.stream);
    };
    const TensorView& input = call.batch.input.dtype == DType::kF8E4M3 ? layout.input : call.batch.input;
    run_phase(kUpPhase);
    for (int bank = 0; bank < kBanks; ++bank) {
      const BankBuffers& buffers = layout.buffers[bank];
      if (!buffers.gate_up.defined()) continue;
      if (call.hooks.after_gate_up) {
        call.hooks.after_gate_up({call.batch, bank == kShared, input, buffers.gate_up, call.stream});
      }
      launch_activate(buffers.gate_up, buffers.activations, problem_.config.activation, call.stream);
    }
    // With hooks, no counter says when the activations are ready.
    layout.job.follows_operands = prepare_operands_of(kDownPhase, layout, call.stream) && !problem_.hooked;
    run_phase(kDownPhase);
    for (int bank = 0; bank < kBanks; ++bank) {
      const BankBuffers& buffers = layout.buffers[bank];
      if (!buffers.outputs.defined() || !call.hooks.after_down) continue;
      const TensorView rows = buffers.activations.defined() ? buffers.activations : input.repeat(1);
      call.hooks.after_down({call.batch, bank == kShared, rows, buffers.outputs, call.stream});
    }
  }

  Combine describe_combine(const Call& call, const Layout& layout) const {
    const ExpertsConfig& config = problem_.config;
    const Batch& batch = call.batch;
    const TensorView& rows = layout.buffers[problem_.routed.defined() ? kRouted : kShared].outputs;
    const auto terms = [&](int bank, const TensorView& weights) {
      return Terms{layout.buffers[bank].outputs.data, layout.job.banks[bank].row_of_pair, Strided(weights)};
    };
    const bool separate = batch.output.ndim == 3;
    return {.tokens = layout.job.tokens,
            .top_k = layout.job.banks[kRouted].top_k,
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
