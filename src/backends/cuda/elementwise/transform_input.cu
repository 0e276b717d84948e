#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/elementwise/transform_input.hpp"
#include "backends/cuda/gemm/input_transforms.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {
namespace {

constexpr int kThreads = 256;

/// Rows start on 16 bytes and are padded to them.
__device__ const uint4* input_row(const GemmParams& gemm, int index) {
  return reinterpret_cast<const uint4*>(static_cast<const char*>(gemm.input) + std::int64_t{index} * gemm.input_pitch);
}

/// The grouped kernel that follows starts beside this one, and reads the plan without waiting (see ThreadBlock). Before
/// the up phase the plan may still be running, so this lets it start only after the wait. Before the down phase the
/// plan has ended, or the up launch would not have let this kernel start. The down launch may then start even while the
/// up launch runs: it reads the activations only once `Progress::activated` says so.
__device__ void follow_previous_kernel(Phase phase) {
  if (phase == kDownPhase) let_next_kernel_start();
  wait_for_previous_kernel();
  if (phase == kUpPhase) let_next_kernel_start();
}

/// Puts one input row in the order of each of its `pairs`, which begin at `first_pair`.
__device__ void reorder(const ExpertSet& set, Phase phase, int first_pair, int pairs, uint4* row_copy) {
  const GemmParams& gemm = set.gemms[phase];
  const TransformedInput& transformed = gemm.transformed;
  const auto order_of = [&](int expert) {
    return reinterpret_cast<const uint4*>(gemm.packed.order + std::int64_t{expert} * transformed.k);
  };
  // Lane i looks up pair i.
  const int pair = first_pair + lane_index();
  const int row = lane_index() < pairs ? set.row_of_pair[pair] : kNone;
  unsigned present = __ballot_sync(kAllLanes, row >= 0);
  if (present == 0) return;
  const int expert = row >= 0 && set.lookup.any() ? set.lookup.expert_of(pair / set.top_k, pair % set.top_k) : 0;
  const int first_row = from_lane(__ffs(present) - 1, row);
  const uint4* from = input_row(gemm, gemm.input_of_row != nullptr ? gemm.input_of_row[first_row] : first_row);
  const uint4* first_order = order_of(from_lane(__ffs(present) - 1, expert));
  for (int i = threadIdx.x * 2; i < transformed.k / 8; i += blockDim.x * 2) prefetch_to_l1(first_order + i);
#pragma unroll 4
  for (int i = threadIdx.x; i < ceil_div(gemm.k, 8); i += blockDim.x) row_copy[i] = from[i];
  __syncthreads();

  for (; present != 0; present &= present - 1) {
    const int lane = __ffs(present) - 1;
    const uint4* order = order_of(from_lane(lane, expert));
    auto* to = reinterpret_cast<uint4*>(transformed.rows + std::int64_t{from_lane(lane, row)} * transformed.pitch);
#pragma unroll 4
    for (int i = threadIdx.x; i < transformed.k / 8; i += blockDim.x) to[i] = gather_eight(row_copy, __ldg(order + i));
  }
}

/// A block for each `pairs_at_once`, which share an input row. Its threads copy the row to shared memory, meet at a
/// barrier, and gather from it. The barrier here keeps the next row from overwriting it too soon.
__global__ void __launch_bounds__(kThreads)
    reorder_kernel(const __grid_constant__ ExpertSet set, Phase phase, int pairs_at_once, LiveRows live) {
  extern __shared__ uint4 row_copy[];
  follow_previous_kernel(phase);
  live.for_each(set.rows / pairs_at_once, blockIdx.x, gridDim.x, [&](int unit) {
    reorder(set, phase, unit * pairs_at_once, pairs_at_once, row_copy);
    __syncthreads();
  });
}

/// `Warps` warps for each input row, which `pairs_per_row` pairs share.
template <DType Type, int Warps>
__device__ void round_row(const ExpertSet& set, Phase phase, int pairs_per_row, int unit, float* maxima) {
  const GemmParams& gemm = set.gemms[phase];
  const TransformedInput& transformed = gemm.transformed;
  constexpr int kRowThreads = Warps * kWarpSize;
  const int thread = threadIdx.x % kRowThreads;
  const int index = gemm.input_of_row != nullptr ? unit : set.row_of_pair[unit];
  if (index < 0) return;
  const int row = thread < pairs_per_row ? set.row_of_pair[unit * pairs_per_row + thread] : kNone;

  const uint4* from = input_row(gemm, index);
  const int chunks = ceil_div(gemm.k, 8);
  const auto for_each_chunk = [&](auto visit) {
#pragma unroll 4
    for (int chunk = thread; chunk < chunks; chunk += kRowThreads) {
      const uint4 bits = from[chunk];
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = chunk * 8 + i < gemm.k ? load_float(&bits, Type, i) : 0;
      visit(chunk, values);
    }
  };
  float largest = 0;
  for_each_chunk([&](int /*chunk*/, const float(&values)[8]) {
#pragma unroll
    for (const float value : values) largest = fmaxf(largest, fabsf(value));
  });
  largest = warp_max(largest);
  if constexpr (Warps > 1) {
    maxima[warp_index()] = largest;
    __syncthreads();
    largest = warp_max(maxima[lane_index() % Warps]);
  }
  const float scale = e4m3_scale(largest);
  if (row >= 0) transformed.scale_of_row[row] = scale;
  auto* to = reinterpret_cast<uint2*>(transformed.rows + std::int64_t{index} * transformed.pitch);
  for_each_chunk(
      [&, factor = 1 / scale](int chunk, const float(&values)[8]) { to[chunk] = eight_to_e4m3(values, factor); });
}

template <DType Type, int Warps>
__global__ void __launch_bounds__(kThreads)
    round_kernel(const __grid_constant__ ExpertSet set, Phase phase, int pairs_per_row, LiveRows live) {
  __shared__ float maxima[kThreads / kWarpSize];
  follow_previous_kernel(phase);
  constexpr int kRows = kThreads / kWarpSize / Warps;
  live.for_each(set.rows / pairs_per_row, blockIdx.x * kRows + warp_index() / Warps, gridDim.x * kRows, [&](int unit) {
    round_row<Type, Warps>(set, phase, pairs_per_row, unit, maxima);
    if constexpr (Warps > 1) __syncthreads();
  });
}

template <DType Type>
void launch_round(const ExpertSet& set, Phase phase, const LiveRows& live, Stream stream) {
  const GemmParams& gemm = set.gemms[phase];
  const int pairs_per_row = gemm.input_of_row == set.token_of_row ? set.top_k : 1;
  const int rows = set.rows / pairs_per_row;
  constexpr int kWarps = kThreads / kWarpSize;
  if (gemm.k <= 1024) {
    launch(round_kernel<Type, 1>, {dim3(ceil_div(live.at_once(rows, kWarpSize), kWarps)), kThreads}, stream, set, phase,
           pairs_per_row, live);
  } else {
    launch(round_kernel<Type, kWarps>, {dim3(live.at_once(rows, kThreads)), kThreads}, stream, set, phase,
           pairs_per_row, live);
  }
}

}  // namespace

void prepare_transform_input() {
  static_assert(2 * kMaxActOrderK <= kLeastSharedBytes);
  check(cudaFuncSetAttribute(reorder_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 2 * kMaxActOrderK),
        "reserve shared memory for act-order");
}

void launch_transform_input(const ExpertSet& set, Phase phase, const LiveRows& live, Stream stream) {
  const GemmParams& gemm = set.gemms[phase];
  if (gemm.packed.order != nullptr) {
    const std::size_t bytes = round_up(gemm.k, 8) * 2;
    // A block's loads wait for each other, so many rows go faster with more and smaller blocks.
    constexpr int kManyRows = 1024;
    const int threads = set.rows < kManyRows ? kThreads : std::clamp(round_up(gemm.k / 32, kWarpSize), 64, kThreads);
    // With enough tokens to fill the GPU, a block serves all choices of one, and reads its row once.
    const bool by_token = gemm.input_of_row == set.token_of_row && set.rows / set.top_k >= kManyRows;
    const int pairs_at_once = by_token ? set.top_k : 1;
    launch(reorder_kernel, {dim3(live.at_once(set.rows / pairs_at_once, threads)), threads, bytes}, stream, set, phase,
           pairs_at_once, live);
  } else if (gemm.transformed.source == DType::kBF16) {
    launch_round<DType::kBF16>(set, phase, live, stream);
  } else {
    launch_round<DType::kF16>(set, phase, live, stream);
  }
}

}  // namespace moiety::cuda
