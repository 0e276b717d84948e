// The kernels that follow each phase's products.
#include "backends/cuda/experts/gemv/expand.cuh"
#include "backends/cuda/gemm/activation.cuh"
#include "backends/cuda/params/checked_slots.cuh"
#include "backends/cuda/runtime/carveout.cuh"

namespace moiety::cuda {
namespace {

constexpr int kActivatingWarps = 4;

/// Like rehearse_then_run, for a `run` that polls. The wait then only keeps the kernels' ends in order.
template <class Run>
__device__ __forceinline__ void rehearse_then_poll(Run run) {
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) run(pass == 1);
  wait_for_previous_kernel();
}

/// Block (x, y) works on pair y.
template <DType Type>
__global__ void __maxnreg__(64)
    activate_kernel(const __grid_constant__ Job job, const __grid_constant__ LoneMail mail) {
  let_next_kernel_start();
  const LonePair pair(job, blockIdx.y);
  const Product& product = job.banks[pair.bank].products[kUpPhase];
  const int first_row = (blockIdx.x * kActivatingWarps + warp_index()) * kExpandRows;
  const auto [expert, adapter_id, weight] = read_route(job, pair, job.routing_weights);
  const LoneAdapter adapter(job, product, adapter_id);
  if (expert < 0 || first_row >= lone_parts(product) * kLonePartRows) return wait_for_previous_kernel();

  Expand<Type> expand(job, mail, kUpPhase, pair, expert, adapter, product.scale_of_row != nullptr ? weight : 1,
                      first_row);
  const int half = lane_index() % 2;
  const int feature = expand.feature(half);
  std::uint16_t* to = mail.activations.of(pair.index) + feature;
  const bool stores = feature < round_up(product.features, 8) && !(product.paired && half == 1);
  const bool takes_second = product.paired ? product.gate_is_second : half == 1;
  rehearse_then_poll([&](bool live) {
    const float2 both = expand.finish(live);
    with_function(job.activation, [&](auto function) {
      float value = function(takes_second ? both.y : both.x);
      if (product.paired) value *= clamp_up(job.activation, takes_second ? both.x : both.y);
      if (live && stores) ptx::post(to, ptx::pack<Type>(feature < product.features ? value : 0, 0));
    });
  });
}

/// A block has kExpandRows features of the output, and a warp for each pair.
template <DType Type>
__global__ void __maxnreg__(56) combine_kernel(const __grid_constant__ Job job, const __grid_constant__ LoneMail mail,
                                               const __grid_constant__ Combine combine) {
  __shared__ std::uint16_t rows[kLoneMostPairs][kExpandRows];
  __shared__ float weights[kLoneMostPairs];
  let_next_kernel_start();
  const int index = warp_index();
  const LonePair pair(job, index);
  const int first_row = blockIdx.x * kExpandRows;
  const Route route = read_route(job, pair, combine.terms[pair.bank].weights);
  const int expert = route.expert;
  const LoneAdapter adapter(job, job.banks[pair.bank].products[kDownPhase], expert < 0 ? kNone : route.adapter_id);
  const bool in_bad_segment = !check_segments(job.slots, job.faults) && job.slots.is_in_bad_segment(0);
  const unsigned faults =
      (expert == kInvalid ? kBadExpertId : 0) | (adapter.slot == kInvalid || in_bad_segment ? kBadAdapterId : 0);
  if (faults != 0 && blockIdx.x == 0) report(job.faults, faults);
  weights[index] = faults != 0 ? NAN : expert < 0 ? 0 : route.weight;
  Expand<Type> expand(job, mail, kDownPhase, pair, max(expert, 0), adapter, 1, first_row);
  const int half = lane_index() % 2;
  std::uint16_t& term = rows[index][expand.feature(half) - first_row];
  const int feature = first_row + lane_index();
  const auto plus_term = [&](int pair, float sum) {
    return fmaf(weights[pair], load_float(rows[pair], Type, lane_index()), sum);
  };

  rehearse_then_poll([&](bool live) {
    if (live) __syncthreads();  // the rehearsal has read its terms
    const float2 both = expand.finish(live && expert >= 0);
    term = expert < 0 ? 0 : ptx::pack<Type>(half == 0 ? both.x : both.y, 0);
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

void prepare_lone_finish() {
  share_sms_with_stages(activate_kernel<DType::kBF16>);
  share_sms_with_stages(activate_kernel<DType::kF16>);
  share_sms_with_stages(combine_kernel<DType::kBF16>);
  share_sms_with_stages(combine_kernel<DType::kF16>);
}

void launch_lone_activate(const Job& job, const LoneMail& mail, DType dtype, Stream stream) {
  const int parts =
      std::max(lone_parts(job.banks[kRouted].products[kUpPhase]), lone_parts(job.banks[kShared].products[kUpPhase]));
  const dim3 grid(ceil_div(parts * kLonePartRows, kActivatingWarps * kExpandRows), lone_pairs(job));
  launch(dtype == DType::kBF16 ? activate_kernel<DType::kBF16> : activate_kernel<DType::kF16>,
         {grid, kActivatingWarps * kWarpSize}, stream, job, mail);
}

void launch_lone_combine(const Job& job, const LoneMail& mail, const Combine& combine, Stream stream) {
  launch(combine.row_dtype == DType::kBF16 ? combine_kernel<DType::kBF16> : combine_kernel<DType::kF16>,
         {dim3(ceil_div(combine.hidden, kExpandRows)), lone_pairs(job) * kWarpSize}, stream, job, mail, combine);
}

}  // namespace moiety::cuda
