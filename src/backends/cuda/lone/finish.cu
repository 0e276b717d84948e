// The kernels that follow each phase's products.
#include "backends/cuda/lone/expand.cuh"
#include "backends/cuda/pipeline/activation.cuh"
#include "backends/cuda/runtime/neighbours.cuh"
#include "backends/cuda/runtime/rehearsal.cuh"

namespace moiety::cuda {
namespace {

constexpr int kActivatingWarps = kLoneSumsAlignment / kExpandRows;

__device__ __forceinline__ void start(const Job& job) {
  let_next_kernel_start();
  forget_earlier_batches();
  prefetch_parameter(job);
  __syncthreads();
}

/// Block (x, y) works on pair y.
template <DType Type>
__global__ void __maxnreg__(56) activate_kernel(const __grid_constant__ Job job, LoneSums sums) {
  start(job);
  const LonePair pair(job, blockIdx.y);
  const Product& product = job.banks[pair.bank].products[kUpPhase];
  const int first_row = (blockIdx.x * kActivatingWarps + warp_index()) * kExpandRows;
  const int expert = expert_of(job, pair);
  const int slot = slot_of(job, product);
  if (slot == kInvalid && threadIdx.x == 0) atomicOr(job.faults, kBadAdapterId);
  if (expert < 0 || blockIdx.x * kActivatingWarps * kExpandRows >= lone_parts(product) * kLonePartRows) {
    return wait_for_previous_kernel();
  }

  Expand<Type> expand(job, kUpPhase, pair, expert, slot, first_row);
  const int half = lane_index() % 2;
  const int feature = expand.feature(half);
  auto* to = static_cast<std::uint16_t*>(product.output) + pair.choice * product.output_pitch + feature;
  const bool stores = feature < product.features && !(product.paired && half == 1);
  const bool takes_second = product.paired ? product.gate_is_second : half == 1;
  rehearse_then_run(true, [&](bool live) {
    const float2 both = expand.finish(sums.values + blockIdx.y * sums.pitch, live);
    with_function(job.activation, [&](auto function) {
      float value = function(takes_second ? both.y : both.x);
      if (product.paired) value *= clamp_up(job.activation, takes_second ? both.x : both.y);
      if (live && stores) *to = ptx::pack<Type>(value, 0);
    });
  });
}

/// A block has kExpandRows features of the output, and a warp for each pair.
template <DType Type>
__global__ void __maxnreg__(56)
    combine_kernel(const __grid_constant__ Job job, LoneSums sums, const __grid_constant__ Combine combine) {
  __shared__ std::uint16_t rows[kLoneMostPairs][kExpandRows];
  __shared__ float weights[kLoneMostPairs];
  prefetch_parameter(combine);
  start(job);
  const int index = warp_index();
  const LonePair pair(job, index);
  const int first_row = blockIdx.x * kExpandRows;
  const int expert = expert_of(job, pair);
  const int slot = slot_of(job, job.banks[pair.bank].products[kDownPhase]);
  const Strided& given = combine.terms[pair.bank].weights;
  weights[index] = expert < 0 ? 0 : given ? given.value(0, pair.choice) : 1;
  Expand<Type> expand(job, kDownPhase, pair, max(expert, 0), expert < 0 ? kNone : slot, first_row);
  const int half = lane_index() % 2;
  std::uint16_t& term = rows[index][expand.feature(half) - first_row];
  const int feature = first_row + lane_index();
  const auto plus_term = [&](int pair, float sum) {
    return fmaf(weights[pair], load_float(rows[pair], Type, lane_index()), sum);
  };

  rehearse_then_run(true, [&](bool live) {
    const float2 both = expand.finish(sums.values + index * sums.pitch, live);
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

void launch_lone_activate(const Job& job, const LoneSums& sums, DType dtype, Stream stream) {
  const int parts =
      std::max(lone_parts(job.banks[kRouted].products[kUpPhase]), lone_parts(job.banks[kShared].products[kUpPhase]));
  const dim3 grid(ceil_div(parts * kLonePartRows, kActivatingWarps * kExpandRows), lone_pairs(job));
  launch(dtype == DType::kBF16 ? activate_kernel<DType::kBF16> : activate_kernel<DType::kF16>,
         {grid, kActivatingWarps * kWarpSize}, stream, job, sums);
}

void launch_lone_combine(const Job& job, const LoneSums& sums, const Combine& combine, Stream stream) {
  launch(combine.row_dtype == DType::kBF16 ? combine_kernel<DType::kBF16> : combine_kernel<DType::kF16>,
         {dim3(ceil_div(combine.hidden, kExpandRows)), lone_pairs(job) * kWarpSize}, stream, job, sums, combine);
}

}  // namespace moiety::cuda
