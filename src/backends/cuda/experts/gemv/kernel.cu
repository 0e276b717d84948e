// The gemv kernel: the base GEMVs and the shrinks of one phase.
//
// Its warps are each team's four consumers, then each team's producer, then one that lets the next kernel start. Each
// team's shared memory is a `Header`, the stages, the token's input, and any transformed input. A stage holds only
// weights.
//
//   Barrier                   Count          Who arrives                                 Who waits
//   stage full                32             The team's producer threads, and TMA bytes  The team's consumers
//   stage empty               4              Each of the team's consumer warps           The team's producer
//   kStartBarrier             160 a team     All teams, after initialising mbarriers     The same
//   kFirstTeamBarrier + team  128            The team's consumers, in GemvToken          The same
//   kSentinelBarrier          128 a team     All consumers of the up phase, after their  The last warp
//                             and 32         sentinels, and the last warp
#include <algorithm>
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

static_assert(kGemvRankChunks == kGemvConsumerWarps);

struct alignas(kGemvHeaderBytes) Header {
  RingBarriers<kMaxStages> barriers;
  Work shrink;
  float maxima[kGemvConsumerWarps];
};
static_assert(sizeof(Header) == kGemvHeaderBytes);

/// Layers without FP8 products have a kernel without their code, which is faster from a cold instruction cache.
template <DType Type, bool MayBeFp8>
class Team {
 public:
  __device__ __forceinline__ Team(const ExpertsParams& params, const GemvLaunch& launch, int number, int warp,
                                  std::uint8_t* memory)
      : params_(params),
        launch_(launch),
        number_(number),
        own_(assignment_of(params, launch, number)),
        pair_(params, own_.pair),
        gemm_(params.sets[pair_.set].gemms[launch.phase]),
        header_(*reinterpret_cast<Header*>(memory)),
        pipeline_(launch.stages, header_.barriers, memory + kGemvHeaderBytes),
        token_(gemm_, memory + kGemvHeaderBytes + launch.stages.count * launch.stages.bytes, launch.input_bytes),
        warp_(warp) {}

  __device__ __forceinline__ void run(const WeightMaps& maps) {
    const CopySm90<GemvShape> copies{maps};
    if (warp_ == 1) header_.barriers.init(kWarpSize, kGemvConsumerWarps);
    if (warp_ == 2 && own_.task == Task::kGemm) copies.prefetch_maps(params_);
    if (is_producer()) prefetch_parameter(launch_);
    if (is_up()) prefetch_batch();
    arch::fence_async_proxy();
    arch::sync_threads(kStartBarrier, launch_.teams_per_block * kGemvTeamThreads);
    // Only the call's first kernel waits before it works. The down phase's inputs come through the handoff.
    if (is_up()) {
      wait_for_previous_kernel();
      if (!is_producer()) write_sentinels(launch_, number_, own_, launch_.cuts[pair_.set], gemm_);
      if (!is_producer() && own_.task != Task::kNothing) token_.fetch_input();
    }
    if (own_.task == Task::kShrink) shrink();
    if (own_.task == Task::kGemm) multiply(copies);
    arch::wait_for_copies();
    wait_for_previous_kernel();
  }

 private:
  __device__ __forceinline__ bool is_up() const { return launch_.phase == kUpPhase; }
  __device__ __forceinline__ bool is_fp8() const { return MayBeFp8 && gemm_.is_fp8(); }
  __device__ __forceinline__ bool is_producer() const { return warp_ == kGemvConsumerWarps; }

  __device__ __forceinline__ void prefetch_batch() const {
    if (is_producer()) prefetch_to_l2(address_of(params_.sets[kRouted].lookup.ids, 0, pair_.choice));
    if (number_ > 0) return;
    if (params_.slots.ids) prefetch_to_l2(params_.slots.ids.data);
    prefetch_tables(params_, warp_ * kWarpSize + lane_index(), kGemvTeamThreads);
  }

  __device__ __forceinline__ void poll_activations() const {
    if (!is_up()) token_.poll_activations(launch_.handoff.activations.of(own_.pair));
  }

  template <class Fill>
  __device__ __forceinline__ void fill_stages(KRange range, Fill fill) {
    pipeline_.for_each_stage(range, [&](int first, int k_tiles) {
      pipeline_.wait_until_empty();
      fill(pipeline_, first, k_tiles);
    });
  }

  // The adapter's rank is known only here, on the GPU. The pair's shrinking teams take its rank chunks in turn. A
  // second round is rare, and looks the adapter up again to spare registers.
  __device__ __forceinline__ void shrink() {
    const int teams = launch_.shrinking_teams;
    std::uint32_t vector = 0;
#pragma unroll 1
    for (int first = own_.index, total = INT_MAX; first < total; first += teams * kGemvRankChunks) {
      const Route route = read_route(params_, pair_);
      const GemvAdapter adapter(params_, gemm_, route.adapter_id);
      const int expert = first_lane(route.expert);
      const int slot = first_lane(adapter.slot);
      if (expert < 0 || slot < 0) return;
      const RankChunkCounts counts =
          count_rank_chunks(params_, gemm_.paired, slot, adapter.factors[0], adapter.factors[1]);
      total = first_lane(counts.total());
      if (first >= total) return;
      const int rank_chunks = min(ceil_div(total - first, teams), kGemvRankChunks);
      const int own_rank_chunk = first + min(is_producer() ? lane_index() : warp_, rank_chunks - 1) * teams;
      const RankChunk rank_chunk = counts.rank_chunk(own_rank_chunk, slot, 0, 1);
      const RankChunkSource source =
          source_of<true>(params_, gemm_, expert, rank_chunk,
                          rank_chunk.matrices == 2 ? Factors(adapter.factors[1]) : Factors(adapter.factors[0]));
      const int pitch = rank_chunks * kChunkTileBytes;
      const int fitting = launch_.stages.bytes / pitch;  // ACopier copies four k-tiles at a time
      const KRange range{ceil_div(gemm_.k, kTileK), fitting > 4 ? fitting / 4 * 4 : fitting};
      if (is_producer()) {
        // Only this warp reads `header_.shrink`, so __syncwarp orders these writes against its reads.
        __syncwarp();
        if (lane_index() < rank_chunks) header_.shrink.chunks_to_shrink[lane_index()] = source;
        header_.shrink.rank_chunks = rank_chunks;
        __syncwarp();
        fill_stages(range, ACopier<GemvShape>(gemm_, header_.shrink, CopyLanes<1>(0)));
      } else {
        if (first == own_.index) {
          poll_activations();
          vector = token_.plain();
        }
        // A warp without a rank chunk multiplies whatever lies in the stage there, and stores nothing.
        const float2 sums = multiply_plain<Type>(range, pitch, vector, pipeline_);
        if (warp_ < rank_chunks && lane_index() % 4 == 0) store_shrunk(own_rank_chunk, source.scale, sums);
      }
    }
  }

  __device__ __forceinline__ void store_shrunk(int rank_chunk, float scale, float2 sums) const {
    std::uint16_t* to =
        launch_.handoff.shrunk[launch_.phase].of(own_.pair) + rank_chunk * kChunkRanks + lane_index() / 4;
    const std::uint32_t both = arch::pack<Type>(sums.x * scale, sums.y * scale);
    arch::store_relaxed(to, both);
    arch::store_relaxed(to + 8, both >> 16);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_part(int expert, Visit visit) const {
    const GemvCut& cut = launch_.cuts[pair_.set];
    const int end = own_.end_part(cut, gemm_);
#pragma unroll 1
    for (int part = own_.first_part(cut); part < end; ++part) {
      visit(Work{.set = pair_.set,
                 .phase = launch_.phase,
                 .expert = expert,
                 .warpgroups = 1,
                 .first_warpgroup = part,
                 .base = {gemm_.k_tiles(), cut.stage_k_tiles},
                 .quantized = is_fp8(),
                 .streams = true});
    }
  }

  __device__ __forceinline__ void multiply(const CopySm90<GemvShape>& copies) {
    const int expert = first_lane(is_up() ? expert_of(params_, pair_) : read_route(params_, pair_).expert);
    if (expert < 0) return;
    if (is_producer()) {
      load_parts(expert, copies);
    } else {
      multiply_parts(expert);
    }
  }

  __device__ __forceinline__ void load_parts(int expert, const CopySm90<GemvShape>& copies) {
    for_each_part(expert, [&](const Work& work) {
      if (gemm_.is_packed()) {
        fill_stages(work.base, copies.of_packed_tiles(PackedTileSource<GemvShape>(gemm_.packed, work), work, 0));
      } else {
        fill_stages(work.base, copies.of_plain_weights(gemm_, work, 0));
      }
    });
  }

  __device__ __forceinline__ void multiply_parts(int expert) {
    const PackedTiles& packed = gemm_.packed;
    float2 scales{1, 1};
    if (gemm_.is_packed()) scales = reinterpret_cast<const float2*>(packed.matrix_scales)[expert];
    if (packed.order != nullptr) token_.fetch_order(expert);
    if (is_fp8() && warp_ == 0) {
      for_each_part(expert, [&](const Work& work) { prefetch_scales<GemvShape>(gemm_, work); });
    }
    poll_activations();
    const std::uint32_t vector = is_fp8()                  ? token_.in_fp8(header_.maxima, scales.x)
                                 : packed.order != nullptr ? token_.reordered()
                                                           : token_.plain();
    if (is_fp8()) scales.y = scales.x;
    for_each_part(
        expert, [&](const Work& work) __attribute__((always_inline)) {
          const float2 sums = multiply_part(work, vector);
          float* to = launch_.handoff.sums[launch_.phase].of(own_.pair) + work.first_warpgroup * kGemvPartRows +
                      warp_ * 16 + lane_index() / 4;
          if (lane_index() % 4 == 0)
            arch::store_relaxed(to, sums.x * scales.x), arch::store_relaxed(to + 8, sums.y * scales.y);
        });
  }

  __device__ __forceinline__ float2 multiply_part(const Work& work, std::uint32_t vector) {
    if (is_fp8()) return multiply_fp8(gemm_, work, vector, pipeline_);
    if (!gemm_.is_packed()) return multiply_plain<Type>(work.base, GemvShape::kWarpgroupTileBytes, vector, pipeline_);
    float2 sums;
    with_codes(
        gemm_.packed.codes, [&](auto codes) __attribute__((always_inline)) {
          sums = multiply_packed<Type, codes.value>(gemm_.packed, work.base, vector, pipeline_);
        });
    return sums;
  }

  const ExpertsParams& params_;
  const GemvLaunch& launch_;
  const int number_;
  const Assignment own_;
  const GemvPair pair_;
  const GemmParams& gemm_;
  Header& header_;
  GemvPipeline pipeline_;
  const GemvToken<Type> token_;
  const int warp_;
};

// So few registers leave room on the SM for blocks of the next kernels.
template <DType Type, bool MayBeFp8>
__global__ void __maxnreg__(72)
    gemv_kernel(const __grid_constant__ ExpertsParams params, const __grid_constant__ GemvLaunch launch,
                const __grid_constant__ WeightMaps maps) {
  extern __shared__ __align__(1024) std::uint8_t shared_bytes[];
  // The consumers come first, since a warpgroup must begin at a multiple of four warps.
  const int warp = first_lane(warp_index());
  const int producer = warp - launch.teams_per_block * kGemvConsumerWarps;
  if (producer == launch.teams_per_block) return let_next_start_after_sentinels(launch);
  const int team = producer >= 0 ? producer : warp / kGemvConsumerWarps;
  Team<Type, MayBeFp8>(params, launch, team * launch.blocks + blockIdx.x,
                       producer >= 0 ? kGemvConsumerWarps : warp % kGemvConsumerWarps,
                       shared_bytes + team * launch.team_bytes)
      .run(maps);
}

template <bool MayBeFp8>
auto kernel_for(DType dtype) {
  return dtype == DType::kBF16 ? gemv_kernel<DType::kBF16, MayBeFp8> : gemv_kernel<DType::kF16, MayBeFp8>;
}

}  // namespace

void prepare_gemv(int shared_bytes) {
  for (const auto kernel : {kernel_for<false>(DType::kBF16), kernel_for<false>(DType::kF16),
                            kernel_for<true>(DType::kBF16), kernel_for<true>(DType::kF16)}) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "reserve shared memory for one token");
    prefer_max_shared_memory(kernel);
  }
}

void launch_gemv(const ExpertsParams& params, const GemvLaunch& gemv, const WeightMaps& maps, DType dtype,
                 Stream stream) {
  // Both phases take the same kernel, so that the second finds it in the cache.
  const auto has_fp8 = [](const ExpertSet& set) { return std::ranges::any_of(set.gemms, &GemmParams::is_fp8); };
  launch(std::ranges::any_of(params.sets, has_fp8) ? kernel_for<true>(dtype) : kernel_for<false>(dtype),
         {dim3(gemv.blocks), gemv.teams_per_block * kGemvTeamThreads + kWarpSize,
          static_cast<std::size_t>(gemv.teams_per_block) * gemv.team_bytes},
         stream, params, gemv, maps);
}

}  // namespace moiety::cuda
