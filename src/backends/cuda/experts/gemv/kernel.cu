// The base products and the shrinks of one phase.
#include <climits>

#include "backends/cuda/experts/gemv/mainloop.cuh"
#include "backends/cuda/experts/gemv/routing.cuh"
#include "backends/cuda/experts/gemv/token.cuh"
#include "backends/cuda/gemm/copy_lora.cuh"
#include "backends/cuda/gemm/copy_sm90.cuh"
#include "backends/cuda/plan/entries.cuh"
#include "backends/cuda/runtime/carveout.cuh"

namespace moiety::cuda {
namespace {

static_assert(kLoneStrips == kLoneMultiplyingWarps);

struct alignas(kLoneHeaderBytes) Header {
  RingBarriers<kMaxStages> barriers;
  Work shrink;
  float maxima[kLoneMultiplyingWarps];
};
static_assert(sizeof(Header) == kLoneHeaderBytes);

template <DType Type>
class Team {
 public:
  __device__ __forceinline__ Team(const Job& job, const LoneProducts& launch, int number, int warp,
                                  std::uint8_t* memory)
      : job_(job),
        launch_(launch),
        number_(number),
        own_(assignment_of(job, launch, number)),
        pair_(job, own_.pair),
        product_(job.banks[pair_.bank].products[launch.phase]),
        header_(*reinterpret_cast<Header*>(memory)),
        stages_(launch.stages, header_.barriers, memory + kLoneHeaderBytes),
        token_(product_, memory + kLoneHeaderBytes + launch.stages.count * launch.stages.bytes, launch.input_bytes),
        warp_(warp) {}

  __device__ __forceinline__ void run(const WeightMaps& maps) {
    const BulkCopies<LoneShape> copies{maps};
    if (warp_ == 1) header_.barriers.init(kWarpSize, kLoneMultiplyingWarps);
    if (warp_ == 2 && own_.task == Task::kMultiply) copies.prefetch_maps(job_);
    if (loads()) prefetch_parameter(launch_);
    if (is_up()) prefetch_batch();
    ptx::fence_async_proxy();
    ptx::sync_threads(kStartBarrier, launch_.teams_per_block * kLoneTeamThreads);
    if (is_up()) {
      wait_for_previous_kernel();
      if (!loads()) blank_mail(launch_, number_, own_, launch_.cuts[pair_.bank], product_);
      if (!loads() && own_.task != Task::kNothing) token_.fetch_input();
    }
    if (own_.task == Task::kShrink) shrink();
    if (own_.task == Task::kMultiply) multiply(copies);
    ptx::wait_for_copies();
    wait_for_previous_kernel();
  }

 private:
  __device__ __forceinline__ bool is_up() const { return launch_.phase == kUpPhase; }
  __device__ __forceinline__ bool loads() const { return warp_ == kLoneMultiplyingWarps; }

  __device__ __forceinline__ void prefetch_batch() const {
    if (loads()) prefetch_to_l2(address_of(job_.banks[kRouted].lookup.ids, 0, pair_.choice));
    if (number_ > 0) return;
    if (job_.slots.ids) prefetch_to_l2(job_.slots.ids.data);
    prefetch_tables(job_, warp_ * kWarpSize + lane_index(), kLoneTeamThreads);
  }

  __device__ __forceinline__ void collect_activations() const {
    if (!is_up()) token_.collect_activations(launch_.mail.activations.of(own_.pair));
  }

  template <class Fill>
  __device__ __forceinline__ void fill_stages(Run run, Fill fill) {
    stages_.for_each_step(run, [&](int first, int slices) {
      stages_.wait_until_empty();
      fill(stages_, first, slices);
    });
  }

  // The ranks are known only here. The pair's shrinking teams take its strips in turn. A second round is rare, and
  // looks the adapter up again to spare registers.
  __device__ __forceinline__ void shrink() {
    const int teams = launch_.shrinking_teams;
    std::uint32_t vector = 0;
#pragma unroll 1
    for (int first = own_.index, total = INT_MAX; first < total; first += teams * kLoneStrips) {
      const Route route = read_route(job_, pair_);
      const LoneAdapter adapter(job_, product_, route.adapter_id);
      const int expert = first_lane(route.expert);
      const int slot = first_lane(adapter.slot);
      if (expert < 0 || slot < 0) return;
      const StripCounts counts = count_strips(job_, product_.paired, slot, adapter.factors[0], adapter.factors[1]);
      total = first_lane(counts.total());
      if (first >= total) return;
      const int strips = min(ceil_div(total - first, teams), kLoneStrips);
      const int own_strip = first + min(loads() ? lane_index() : warp_, strips - 1) * teams;
      const Strip strip = counts.strip(own_strip, slot, 0, 1);
      const StripSource source =
          source_of<true>(job_, product_, expert, strip,
                          strip.matrices == 2 ? Factors(adapter.factors[1]) : Factors(adapter.factors[0]));
      const int pitch = strips * kStripSliceBytes;
      const int fitting = launch_.stages.bytes / pitch;  // ACopier is faster with whole fours
      const Run run{ceil_div(product_.depth, kSliceDepth), fitting > 4 ? fitting / 4 * 4 : fitting};
      if (loads()) {
        __syncwarp();
        if (lane_index() < strips) header_.shrink.shrunk_strips[lane_index()] = source;
        header_.shrink.strips = strips;
        __syncwarp();
        fill_stages(run, ACopier<LoneShape>(product_, header_.shrink, CopyLanes<1>(0)));
      } else {
        if (first == own_.index) {
          collect_activations();
          vector = token_.plain();
        }
        // A warp without a strip multiplies whatever lies there.
        const float2 sums = multiply_plain<Type>(run, pitch, vector, stages_);
        if (warp_ < strips && lane_index() % 4 == 0) post_shrunk(own_strip, source.scale, sums);
      }
    }
  }

  __device__ __forceinline__ void post_shrunk(int strip, float scale, float2 sums) const {
    std::uint16_t* to = launch_.mail.shrunk[launch_.phase].of(own_.pair) + strip * kStripRanks + lane_index() / 4;
    const std::uint32_t both = ptx::pack<Type>(sums.x * scale, sums.y * scale);
    ptx::post(to, both);
    ptx::post(to + 8, both >> 16);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_part(int expert, Visit visit) const {
    const LoneCut& cut = launch_.cuts[pair_.bank];
    const int end = own_.end_part(cut, product_);
#pragma unroll 1
    for (int part = own_.first_part(cut); part < end; ++part) {
      visit(Work{.bank = pair_.bank,
                 .phase = launch_.phase,
                 .expert = expert,
                 .groups = 1,
                 .first_group = part,
                 .base = {product_.slices(), cut.step_slices},
                 .quantized = product_.is_fp8(),
                 .streams = true});
    }
  }

  __device__ __forceinline__ void multiply(const BulkCopies<LoneShape>& copies) {
    const int expert = first_lane(is_up() ? expert_of(job_, pair_) : read_route(job_, pair_).expert);
    if (expert < 0) return;
    if (loads()) {
      load_parts(expert, copies);
    } else {
      multiply_parts(expert);
    }
  }

  __device__ __forceinline__ void load_parts(int expert, const BulkCopies<LoneShape>& copies) {
    for_each_part(expert, [&](const Work& work) {
      if (product_.has_records()) {
        fill_stages(work.base, copies.of_records(RecordSource<LoneShape>(product_.records, work), work, 0));
      } else {
        fill_stages(work.base, copies.of_plain_weights(product_, work, 0));
      }
    });
  }

  __device__ __forceinline__ void multiply_parts(int expert) {
    const Records& records = product_.records;
    float2 scales{1, 1};
    if (product_.has_records()) scales = reinterpret_cast<const float2*>(records.matrix_scales)[expert];
    if (records.order != nullptr) token_.fetch_order(expert);
    if (product_.is_fp8() && warp_ == 0) {
      for_each_part(expert, [&](const Work& work) { prefetch_scales<LoneShape>(product_, work); });
    }
    collect_activations();
    const std::uint32_t vector = product_.is_fp8()          ? token_.in_fp8(header_.maxima, scales.x)
                                 : records.order != nullptr ? token_.reordered()
                                                            : token_.plain();
    if (product_.is_fp8()) scales.y = scales.x;
    for_each_part(
        expert, [&](const Work& work) __attribute__((always_inline)) {
          const float2 sums = multiply_part(work, vector);
          float* to = launch_.mail.sums[launch_.phase].of(own_.pair) + work.first_group * kLonePartRows + warp_ * 16 +
                      lane_index() / 4;
          if (lane_index() % 4 == 0) ptx::post(to, sums.x * scales.x), ptx::post(to + 8, sums.y * scales.y);
        });
  }

  __device__ __forceinline__ float2 multiply_part(const Work& work, std::uint32_t vector) {
    if (product_.is_fp8()) return multiply_fp8(product_, work, vector, stages_);
    if (!product_.has_records()) return multiply_plain<Type>(work.base, LoneShape::kGroupSliceBytes, vector, stages_);
    float2 sums;
    with_codes(
        product_.records.codes, [&](auto codes) __attribute__((always_inline)) {
          sums = multiply_records<Type, codes.value>(product_.records, work.base, vector, stages_);
        });
    return sums;
  }

  const Job& job_;
  const LoneProducts& launch_;
  const int number_;
  const Assignment own_;
  const LonePair pair_;
  const Product& product_;
  Header& header_;
  LoneStages stages_;
  const LoneToken<Type> token_;
  const int warp_;
};

// These registers leave room for the next kernels' blocks.
template <DType Type>
__global__ void __maxnreg__(72)
    products_kernel(const __grid_constant__ Job job, const __grid_constant__ LoneProducts launch,
                    const __grid_constant__ WeightMaps maps) {
  extern __shared__ __align__(1024) std::uint8_t shared_bytes[];
  // The warps that multiply come first, since wgmma takes them in aligned fours.
  const int warp = first_lane(warp_index());
  const int loader = warp - launch.teams_per_block * kLoneMultiplyingWarps;
  if (loader == launch.teams_per_block) return let_next_start_after_blanking(launch);
  const int team = loader >= 0 ? loader : warp / kLoneMultiplyingWarps;
  Team<Type>(job, launch, team * launch.blocks + blockIdx.x,
             loader >= 0 ? kLoneMultiplyingWarps : warp % kLoneMultiplyingWarps,
             shared_bytes + team * launch.team_bytes)
      .run(maps);
}

}  // namespace

void prepare_lone_products(int shared_bytes) {
  for (const auto kernel : {products_kernel<DType::kBF16>, products_kernel<DType::kF16>}) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "reserve shared memory for one token");
    share_sms_with_stages(kernel);
  }
}

void launch_lone_products(const Job& job, const LoneProducts& products, const WeightMaps& maps, DType dtype,
                          Stream stream) {
  launch(dtype == DType::kBF16 ? products_kernel<DType::kBF16> : products_kernel<DType::kF16>,
         {dim3(products.blocks), products.teams_per_block * kLoneTeamThreads + kWarpSize,
          static_cast<std::size_t>(products.teams_per_block) * products.team_bytes},
         stream, job, products, maps);
}

}  // namespace moiety::cuda
