// The kernels that follow each gemv kernel, and finish its phase.
#include "backends/cuda/experts/gemv/expand.cuh"
#include "backends/cuda/gemm/activation.cuh"
#include "backends/cuda/params/checked_slots.cuh"
#include "backends/cuda/runtime/carveout.cuh"

namespace moiety::cuda {
namespace {

constexpr int kActivatingWarps = 4;

/// Like warm_icache_then_run, for a `run` that polls for its inputs and so needs no wait before it. The wait after it
/// keeps the rule of launch.cuh, that a kernel does not end before the previous one.
template <class Run>
__device__ __forceinline__ void warm_icache_then_poll(Run run) {
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) run(pass == 1);
  wait_for_previous_kernel();
}

/// Block (x, y) works on pair y.
template <DType Type>
__global__ void __maxnreg__(64)
    activate_kernel(const __grid_constant__ ExpertsParams params, const __grid_constant__ GemvHandoff handoff) {
  let_next_kernel_start();
  const GemvPair pair(params, blockIdx.y);
  const GemmParams& gemm = params.sets[pair.set].gemms[kUpPhase];
  const int first_row = (blockIdx.x * kActivatingWarps + warp_index()) * kExpandRows;
  const auto [expert, adapter_id, weight] = read_route(params, pair, params.routing_weights);
  const GemvAdapter adapter(params, gemm, adapter_id);
  if (expert < 0 || first_row >= gemv_parts(gemm) * kGemvPartRows) return wait_for_previous_kernel();

  Expand<Type> expand(params, handoff, kUpPhase, pair, expert, adapter, gemm.scale_of_row != nullptr ? weight : 1,
                      first_row);
  const int half = lane_index() % 2;
  const int feature = expand.feature(half);
  std::uint16_t* to = handoff.activations.of(pair.index) + feature;
  const bool stores = feature < round_up(gemm.features, 8) && !(gemm.paired && half == 1);
  const bool takes_second = gemm.paired ? gemm.gate_is_second : half == 1;
  warm_icache_then_poll([&](bool live) {
    const float2 both = expand.finish(live);
    with_function(params.activation, [&](auto function) {
      float value = function(takes_second ? both.y : both.x);
      if (gemm.paired) value *= clamp_up(params.activation, takes_second ? both.x : both.y);
      if (live && stores) arch::store_relaxed(to, arch::pack<Type>(feature < gemm.features ? value : 0, 0));
    });
  });
}

/// A block has kExpandRows features of the output, and a warp for each pair.
template <DType Type>
__global__ void __maxnreg__(56)
    combine_kernel(const __grid_constant__ ExpertsParams params, const __grid_constant__ GemvHandoff handoff,
                   const __grid_constant__ Combine combine) {
  __shared__ std::uint16_t rows[kGemvMaxPairs][kExpandRows];
  __shared__ float weights[kGemvMaxPairs];
  let_next_kernel_start();
  const int index = warp_index();
  const GemvPair pair(params, index);
  const int first_row = blockIdx.x * kExpandRows;
  const Route route = read_route(params, pair, combine.terms[pair.set].weights);
  const int expert = route.expert;
  const GemvAdapter adapter(params, params.sets[pair.set].gemms[kDownPhase], expert < 0 ? kNone : route.adapter_id);
  const bool in_bad_segment = !check_segments(params.slots, params.faults) && params.slots.is_in_bad_segment(0);
  const unsigned faults =
      (expert == kInvalid ? kBadExpertId : 0) | (adapter.slot == kInvalid || in_bad_segment ? kBadAdapterId : 0);
  if (faults != 0 && blockIdx.x == 0) report(params.faults, faults);
  weights[index] = faults != 0 ? NAN : expert < 0 ? 0 : route.weight;
  Expand<Type> expand(params, handoff, kDownPhase, pair, max(expert, 0), adapter, 1, first_row);
  const int half = lane_index() % 2;
  std::uint16_t& term = rows[index][expand.feature(half) - first_row];
  const int feature = first_row + lane_index();
  const auto plus_term = [&](int pair, float sum) {
    return fmaf(weights[pair], load_float(rows[pair], Type, lane_index()), sum);
  };

  warm_icache_then_poll([&](bool live) {
    // Each warp writes its pair's `rows` and `weights`, and warp 0 reads them all after the second barrier. The first
    // keeps the live pass from writing while warp 0 still reads in the warm-up pass.
    if (live) __syncthreads();
    const float2 both = expand.finish(live && expert >= 0);
    term = expert < 0 ? 0 : arch::pack<Type>(half == 0 ? both.x : both.y, 0);
    __syncthreads();
    if (index > 0 || feature >= combine.hidden) return;
    float sum = 0;
#pragma unroll 4
    for (int choice = 0; choice < combine.top_k; ++choice) sum = plus_term(choice, sum);
    sum = __fmul_rn(sum, combine.routed_scale);
    if (combine.terms[kShared].rows != nullptr) sum = plus_term(combine.top_k, sum);
    if (!live) return;
    if (combine.addend) sum += combine.addend.value(0, feature);
    combine.output.set_value(0, feature, sum);
  });
}

}  // namespace

void prepare_gemv_finish() {
  prefer_max_shared_memory(activate_kernel<DType::kBF16>);
  prefer_max_shared_memory(activate_kernel<DType::kF16>);
  prefer_max_shared_memory(combine_kernel<DType::kBF16>);
  prefer_max_shared_memory(combine_kernel<DType::kF16>);
}

void launch_gemv_activate(const ExpertsParams& params, const GemvHandoff& handoff, DType dtype, Stream stream) {
  const int parts =
      std::max(gemv_parts(params.sets[kRouted].gemms[kUpPhase]), gemv_parts(params.sets[kShared].gemms[kUpPhase]));
  const dim3 grid(ceil_div(parts * kGemvPartRows, kActivatingWarps * kExpandRows), gemv_pairs(params));
  launch(dtype == DType::kBF16 ? activate_kernel<DType::kBF16> : activate_kernel<DType::kF16>,
         {grid, kActivatingWarps * kWarpSize}, stream, params, handoff);
}

void launch_gemv_combine(const ExpertsParams& params, const GemvHandoff& handoff, const Combine& combine,
                         Stream stream) {
  launch(combine.row_dtype == DType::kBF16 ? combine_kernel<DType::kBF16> : combine_kernel<DType::kF16>,
         {dim3(ceil_div(combine.hidden, kExpandRows)), gemv_pairs(params) * kWarpSize}, stream, params, handoff,
         combine);
}

}  // namespace moiety::cuda
