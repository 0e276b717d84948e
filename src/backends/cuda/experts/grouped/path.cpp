// The launches of one call: plan, grouped GEMM, combine. Where a kernel must run between up and down (hooks, FP8
// activations, act-order in wide tiles), the grouped kernel is launched once for each phase.
#include "backends/cuda/experts/grouped/path.hpp"

#include <algorithm>

#include "backends/cuda/elementwise/activate.hpp"
#include "backends/cuda/elementwise/convert_input.hpp"
#include "backends/cuda/elementwise/transform_input.hpp"
#include "backends/cuda/experts/describe.hpp"
#include "backends/cuda/experts/grouped/launcher.hpp"
#include "backends/cuda/experts/grouped/layout.hpp"
#include "backends/cuda/plan/plan.hpp"

namespace moiety::cuda {
namespace {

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

/// Lets the up GEMM write down's input in act-order, so that no kernel needs to run between them.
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

/// Returns whether it launched anything.
bool transform_inputs_of(Phase phase, const ExpertsParams& params, const LiveRows& live, Stream stream) {
  bool launched = false;
  for (const ExpertSet& set : params.sets) {
    if (!needs_transform_kernel(set, phase)) continue;
    launch_transform_input(set, phase, live, stream);
    launched = true;
  }
  return launched;
}

class GroupedPath final : public Path {
 public:
  explicit GroupedPath(const PathContext& context) : problem_(context.problem), launcher_(context) {
    prepare_plan(problem_.device.index);
    prepare_transform_input();
  }

  bool accepts(const Call& /*call*/, const ExpertsParams& /*params*/) const override { return true; }

  std::size_t workspace_bytes(std::int64_t tokens, int top_k) const override {
    ExpertsParams params = describe_sizes(problem_, tokens, top_k);
    return lay_out_grouped(problem_, nullptr, params).bytes;
  }

  void run(const Call& call, ExpertsParams& params) const override {
    GroupedLayout layout = lay_out_grouped(problem_, call.workspace.data, params);
    const bool converts = !can_gather(call.batch.input, layout.input.dtype);
    if (!converts) layout.input = call.batch.input;
    const Load load = expected_load(problem_, call.batch);
    const TileShape& shape = launcher_.shape_for(load);
    describe_buffers(shape, layout, params);
    check_gathered_bytes(params);
    params.first_phase = kUpPhase;
    params.last_phase = kDownPhase;
    launcher_.fit_params(shape, load.pairs, params);

    const LiveRows live = launch_plan(params, layout.live_rows, call.stream);
    if (converts) launch_convert_input(call.batch, live, layout.input, call.stream);
    params.follows_transform = transform_inputs_of(kUpPhase, params, live, call.stream);
    if (runs_by_phase(params)) {
      run_by_phase(call, shape, layout, live, params);
    } else {
      launcher_.launch(shape, params, call.stream);
    }
    launch_combine(describe_combine(problem_, call, params, live), call.stream);
  }

 private:
  /// Whether something must happen between up and down.
  bool runs_by_phase(const ExpertsParams& params) const {
    const auto has_transform = [](const ExpertSet& set) { return needs_transform_kernel(set, kDownPhase); };
    return problem_.hooked || std::ranges::any_of(params.sets, has_transform);
  }

  /// Tells each GEMM where it reads and writes.
  void describe_buffers(const TileShape& shape, const GroupedLayout& layout, ExpertsParams& params) const {
    const TensorView& input = layout.input;
    for (int index = 0; index < kExpertSets; ++index) {
      ExpertSet& set = params.sets[index];
      if (set.experts == 0) continue;
      const SetBuffers& buffers = layout.buffers[index];
      GemmParams& up = set.gemms[kUpPhase];
      GemmParams& down = set.gemms[kDownPhase];
      if (!problem_.hooked && params.kept[index].rows == nullptr)
        set.pair_of_row = nullptr;  // the plan need not write it
      if (up.k == 0) {
        read_from(down, input.data, input.strides[0], set.token_of_row);
      } else {
        read_from(up, input.data, input.strides[0], set.token_of_row);
        up.scale_of_row = set.weight_of_row;
        write_to(up, problem_.hooked ? buffers.gate_up : buffers.activations);
        read_from(down, buffers.activations.data, buffers.activations.strides[1],
                  problem_.hooked ? set.pair_of_row : nullptr);
        down.follows_up = !problem_.hooked;
      }
      write_to(down, buffers.outputs);
      for (GemmParams& gemm : set.gemms) describe_transform(gemm, input.dtype);
      if (!problem_.hooked && shape.tile_rows <= kMaxScatteredRows) scatter_activations(set);
    }
  }

  void run_by_phase(const Call& call, const TileShape& shape, const GroupedLayout& layout, const LiveRows& live,
                    ExpertsParams& params) const {
    const auto run_phase = [&](Phase phase) {
      params.first_phase = params.last_phase = phase;
      launcher_.launch(shape, params, call.stream);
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
    // With hooks, a kernel of its own writes the activations, and no counter says when they are ready. So the down
    // launch must wait for the previous kernel.
    params.follows_transform = transform_inputs_of(kDownPhase, params, live, call.stream) && !problem_.hooked;
    run_phase(kDownPhase);
    for (int set = 0; set < kExpertSets; ++set) {
      const SetBuffers& buffers = layout.buffers[set];
      if (!buffers.outputs.defined() || !call.hooks.after_down) continue;
      const TensorView rows = buffers.activations.defined() ? buffers.activations : input.repeat(1);
      call.hooks.after_down({call.batch, set == kShared, rows, buffers.outputs, call.stream});
    }
  }

  const Problem& problem_;
  GroupedLauncher launcher_;
};

}  // namespace

std::unique_ptr<Path> make_grouped_path(const PathContext& context) { return std::make_unique<GroupedPath>(context); }

}  // namespace moiety::cuda
