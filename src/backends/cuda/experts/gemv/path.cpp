#include "backends/cuda/experts/gemv/path.hpp"

#include <algorithm>
#include <optional>

#include "backends/cuda/elementwise/convert_input.hpp"
#include "backends/cuda/experts/describe.hpp"
#include "backends/cuda/experts/gemv/work_sizes.hpp"
#include "backends/cuda/runtime/api.hpp"

namespace moiety::cuda {
namespace {

/// The kernels are compiled only for sm_90a, so nothing may name them in a build without it.
constexpr bool kHasKernels = is_built_for(9, 0);

struct GemvLayout {
  GemvHandoff handoff;
  TensorView input;  // for a batch whose own input the kernel cannot read
  std::size_t bytes;
};

GemvLayout lay_out(const Problem& problem, const ExpertsParams& params, void* workspace) {
  int hidden = 0;
  int width = 0;
  for (const ExpertSet& set : params.sets) {
    hidden = std::max(hidden, set.gemms[kDownPhase].features);
    width = std::max(width, set.gemms[kDownPhase].k);
  }
  const int ranks = params.sets[kRouted].gemms[kDownPhase].rank_chunks_per_row * kChunkRanks;

  Arena arena(workspace);
  const auto take = [&]<class Value>(PairRows<Value>& rows, int values) {
    rows.pitch = round_up(values, kGemvPartRows);
    rows.values = arena.take<Value>(std::int64_t{gemv_pairs(params)} * rows.pitch);
  };
  GemvLayout layout{};
  GemvHandoff& handoff = layout.handoff;
  take(handoff.sums[kUpPhase], 2 * width);
  take(handoff.shrunk[kUpPhase], 2 * ranks);
  // These three lie end to end, since the first kernel fills them with sentinels as one range.
  const std::size_t before = arena.used();
  take(handoff.activations, width);
  take(handoff.sums[kDownPhase], hidden);
  take(handoff.shrunk[kDownPhase], ranks);
  handoff.later_chunks = static_cast<int>((arena.used() - before) / 16);
  layout.input = take_input(arena, problem, 1);
  layout.bytes = arena.used();
  return layout;
}

class GemvPath final : public Path {
 public:
  /// `params` have the sizes and the weights for one token.
  GemvPath(const PathContext& context, const ExpertsParams& params)
      : problem_(context.problem), workspace_bytes_(lay_out(problem_, params, nullptr).bytes) {
    for (const Phase phase : {kUpPhase, kDownPhase}) {
      for (const bool names_adapters : {false, true}) {
        launches_[names_adapters][phase] = size_gemv(params, phase, names_adapters, context.gpu);
      }
      for (int set = 0; set < kExpertSets; ++set) {
        for (auto& of_spread : maps_.of) of_spread[set][phase] = context.weights.map_of(set, phase, 1);
      }
    }
    if constexpr (kHasKernels) {
      prepare_gemv(context.gpu.shared_bytes);
      prepare_gemv_finish();
    }
  }

  bool accepts(const Call& call, const ExpertsParams& params) const override {
    const ExpertLookup& experts = params.sets[kRouted].lookup;
    const auto& [up, down] = launches_[params.slots.any()];
    return params.tokens == 1 && up && down && !call.fused.masked && call.batch.output.ndim == 2 && experts.ids &&
           !experts.map && !call.fused.routed_preactivations.defined();
  }

  /// The kernels divide the GPU evenly among the token's choices, which leaves much of it idle if most of them are
  /// other processes' experts. They give few SMs to adapters, so high LoRA ranks are faster on the grouped path.
  bool is_fast_for(const Call& call, const ExpertsParams& params) const override {
    constexpr int kHighestMeanRank = 64;
    const std::int64_t expected = call.batch.expected_pairs;
    if (expected > 0 && expected < params.sets[kRouted].rows) return false;
    return !params.slots.any() || call.fused.mean_rank <= kHighestMeanRank;
  }

  std::size_t workspace_bytes(std::int64_t /*tokens*/, int /*top_k*/) const override { return workspace_bytes_; }

  void run(const Call& call, ExpertsParams& params) const override {
    const GemvLayout layout = lay_out(problem_, params, call.workspace.data);
    const GemvHandoff& handoff = layout.handoff;
    const DType dtype = layout.input.dtype;
    const bool converts = !can_gather(call.batch.input, dtype);
    for (ExpertSet& set : params.sets) set.gemms[kUpPhase].input = (converts ? layout.input : call.batch.input).data;
    Combine combine = describe_combine(problem_, call, params, {});
    // These two pointers serve only as flags: the kernels test them for null, and never read through them.
    if (problem_.config.weight_on_input) {
      params.sets[kRouted].gemms[kUpPhase].scale_of_row = handoff.sums[kUpPhase].values;
    }
    if (problem_.shared.defined()) combine.terms[kShared].rows = handoff.sums[kDownPhase].values;
    GemvLaunch up = *launches_[params.slots.any()][kUpPhase];
    GemvLaunch down = *launches_[params.slots.any()][kDownPhase];
    up.handoff = down.handoff = handoff;

    if (converts) launch_convert_input(call.batch, {}, layout.input, call.stream);
    if constexpr (kHasKernels) {
      launch_gemv(params, up, maps_, dtype, call.stream);
      launch_gemv_activate(params, handoff, dtype, call.stream);
      launch_gemv(params, down, maps_, dtype, call.stream);
      launch_gemv_combine(params, handoff, combine, call.stream);
    }
  }

 private:
  const Problem& problem_;
  std::size_t workspace_bytes_;
  // By whether the batch names adapters. They are empty if the token is too long for shared memory.
  std::optional<GemvLaunch> launches_[2][kPhases];
  WeightMaps maps_;
};

}  // namespace

std::unique_ptr<Path> make_gemv_path(const PathContext& context) {
  const Problem& problem = context.problem;
  const bool has_whole_hopper =
      context.gpu.engine == Engine::kHopper && context.gpu.sms == device_info(problem.device.index).sms;
  if (!kHasKernels || !has_whole_hopper || problem.hooked || !problem.routed.defined()) return nullptr;

  ExpertsParams params = describe_sizes(problem, 1, problem.config.top_k);
  describe_weights(problem, context.weights, params);
  const auto has_both_phases = [](const ExpertSet& set) { return set.experts == 0 || set.gemms[kUpPhase].k > 0; };
  if (gemv_pairs(params) > kGemvMaxPairs || !std::ranges::all_of(params.sets, has_both_phases)) return nullptr;
  return std::make_unique<GemvPath>(context, params);
}

}  // namespace moiety::cuda
