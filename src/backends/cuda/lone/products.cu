// The base products and the shrinks of one phase. A block has four warps that multiply, and one that loads.
#include "backends/cuda/hopper/copies.cuh"
#include "backends/cuda/lone/route.cuh"
#include "backends/cuda/lone/steps.cuh"
#include "backends/cuda/lone/token.cuh"
#include "backends/cuda/plan/entries.cuh"
#include "backends/cuda/runtime/neighbours.cuh"

namespace moiety::cuda {
namespace {

constexpr int kThreads = (kLoneMultiplyingWarps + 1) * kWarpSize;
static_assert(kLoneStrips == kLoneMultiplyingWarps);

struct alignas(kLoneHeaderBytes) Header {
  RingBarriers<kMaxStages> barriers;
  Work shrink;
  float maxima[kLoneMultiplyingWarps];
};
static_assert(sizeof(Header) == kLoneHeaderBytes);

/// What a block works on.
struct Assignment {
  bool shrinks;
  int pair;
  int index;  // among the pair's blocks of its kind
};

__device__ Assignment assignment_of(const Job& job, const LoneProducts& launch) {
  int block = blockIdx.x;
  if (block < launch.pairs * launch.shrinking_blocks) return {true, block % launch.pairs, block / launch.pairs};
  block -= launch.pairs * launch.shrinking_blocks;
  if (block < launch.cuts[kShared].blocks) return {false, launch.pairs - 1, block};
  block -= launch.cuts[kShared].blocks;
  return {false, block / launch.cuts[kRouted].blocks, block % launch.cuts[kRouted].blocks};
}

template <DType Type>
class ProductsBlock {
 public:
  __device__ __forceinline__ ProductsBlock(const Job& job, const LoneProducts& launch, std::uint8_t* memory)
      : job_(job),
        launch_(launch),
        own_(assignment_of(job, launch)),
        pair_(job, own_.pair),
        product_(job.banks[pair_.bank].products[launch.phase]),
        header_(*reinterpret_cast<Header*>(memory)),
        stages_(launch.stages, header_.barriers, memory + kLoneHeaderBytes),
        token_(product_, memory + kLoneHeaderBytes + launch.stages.count * launch.stages.bytes, launch.input_bytes),
        warp_(first_lane(warp_index())) {}

  __device__ __forceinline__ void run(const WeightMaps& maps) {
    const BulkCopies<LoneShape> copies{maps};
    const bool is_up = launch_.phase == kUpPhase;
    if (!is_up) {
      let_next_kernel_start();
      forget_earlier_batches();
    }
    if (warp_ == 1) header_.barriers.init(kWarpSize, kLoneMultiplyingWarps);
    if (warp_ == 2 && !own_.shrinks) copies.prefetch_maps(job_);
    if (warp_ == 3) prefetch_parameter(job_);
    if (loads()) prefetch_parameter(launch_);
    if (is_up && blockIdx.x == 0) prefetch_batch();
    ptx::fence_async_proxy();
    __syncthreads();
    if (is_up) {
      wait_for_input();
      let_next_kernel_start();
    }
    if (own_.shrinks) {
      shrink();
    } else if (const int expert = first_lane(expert_of(job_, pair_)); expert < 0) {
      if (expert == kInvalid && threadIdx.x == 0) atomicOr(job_.faults, kBadExpertId);
      wait_for_previous_kernel();
    } else if (loads()) {
      load_parts(expert, copies);
    } else {
      multiply_parts(expert);
    }
    ptx::wait_for_copies();
  }

 private:
  __device__ __forceinline__ bool loads() const { return warp_ == kLoneMultiplyingWarps; }

  __device__ __forceinline__ void prefetch_batch() const {
    const Strided& ids = job_.banks[kRouted].lookup.ids;
    if (threadIdx.x < job_.banks[kRouted].top_k) prefetch_to_l2(address_of(ids, 0, threadIdx.x));
    if (job_.slots.ids) prefetch_to_l2(job_.slots.ids.data);
    prefetch_tables(job_, threadIdx.x, kThreads);
  }

  __device__ __forceinline__ void wait_for_input() const {
    wait_for_previous_kernel();
    if (!loads()) token_.fetch(launch_.phase == kUpPhase ? 0 : pair_.choice);
  }

  template <class Fill>
  __device__ __forceinline__ void fill_stages(Run run, Fill fill) {
    stages_.for_each_step(run, [&](int first, int slices) {
      stages_.wait_until_empty();
      fill(stages_, first, slices);
    });
  }

  // The ranks are known only here, so the pair's shrinking blocks share out as many strips as there are.
  __device__ __forceinline__ void shrink() {
    const int expert = first_lane(expert_of(job_, pair_));
    const int slot = first_lane(slot_of(job_, product_));
    if (expert < 0 || slot < 0) return;
    const StripCounts counts = count_strips(job_, product_, slot);
    const int total = first_lane(counts.total());
    const int each = min(ceil_div(total, launch_.shrinking_blocks), kLoneStrips);
    if (own_.index * each >= total) return;
    if (launch_.phase == kDownPhase && !loads()) wait_for_input();
    const std::uint32_t vector = loads() ? 0 : token_.plain();
#pragma unroll 1
    for (int first = own_.index * each; first < total; first += launch_.shrinking_blocks * each) {
      const int strips = min(total - first, each);
      const int own_strip = min(loads() ? lane_index() : warp_, strips - 1);
      const StripSource source = source_of<true>(job_, product_, expert, counts.strip(first + own_strip, slot, 0, 1));
      const int pitch = strips * kStripSliceBytes;
      const Run run{ceil_div(product_.depth, kSliceDepth), launch_.stages.bytes / pitch};
      if (loads()) {
        __syncwarp();
        if (lane_index() < strips) header_.shrink.shrunk_strips[lane_index()] = source;
        header_.shrink.strips = strips;
        __syncwarp();
        fill_stages(run, ACopier<LoneShape>(product_, header_.shrink, CopyLanes<1>(0)));
      } else {
        // A warp without a strip multiplies whatever lies there.
        const float2 sums = multiply_plain<Type>(run, pitch, vector, stages_);
        if (warp_ < strips && lane_index() % 4 == 0) store_shrunk(source, sums);
      }
    }
  }

  __device__ __forceinline__ void store_shrunk(const StripSource& strip, float2 sums) const {
    const int row = strip.block * job_.banks[pair_.bank].rows + pair_.choice;
    auto* to = static_cast<std::uint16_t*>(product_.shrunk) + row * kStripRanks + lane_index() / 4;
    const std::uint32_t both = ptx::pack<Type>(sums.x * strip.scale, sums.y * strip.scale);
    to[0] = both;
    to[8] = both >> 16;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_part(int expert, Visit visit) const {
    const LoneCut& cut = launch_.cuts[pair_.bank];
    const int end = min((own_.index + 1) * cut.parts_per_block, lone_parts(product_));
#pragma unroll 1
    for (int part = own_.index * cut.parts_per_block; part < end; ++part) {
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
    if (launch_.phase == kDownPhase) wait_for_input();
    const std::uint32_t vector = product_.is_fp8()          ? token_.in_fp8(header_.maxima, scales.x)
                                 : records.order != nullptr ? token_.reordered()
                                                            : token_.plain();
    if (product_.is_fp8()) scales.y = scales.x;
    for_each_part(
        expert, [&](const Work& work) __attribute__((always_inline)) {
          const float2 sums = multiply_part(work, vector);
          float* to = launch_.sums.values + own_.pair * launch_.sums.pitch + work.first_group * kLonePartRows +
                      warp_ * 16 + lane_index() / 4;
          if (lane_index() % 4 == 0) to[0] = sums.x * scales.x, to[8] = sums.y * scales.y;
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
  const Assignment own_;
  const LonePair pair_;
  const Product& product_;
  Header& header_;
  LoneStages stages_;
  const LoneToken<Type> token_;
  const int warp_;
};

// These registers leave room for the next kernel's blocks beside kLoneMostBlocks of this one.
template <DType Type>
__global__ void __maxnreg__(72)
    products_kernel(const __grid_constant__ Job job, const __grid_constant__ LoneProducts launch,
                    const __grid_constant__ WeightMaps maps) {
  extern __shared__ __align__(1024) std::uint8_t shared_bytes[];
  ProductsBlock<Type>(job, launch, shared_bytes).run(maps);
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
         {dim3(products.blocks(job)), kThreads, static_cast<std::size_t>(products.shared_bytes)}, stream, job, products,
         maps);
}

}  // namespace moiety::cuda
