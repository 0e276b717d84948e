#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/elementwise/transform_input.hpp"
#include "backends/cuda/gemm/input_transforms.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {
namespace {

constexpr int kThreads = 256;

/// Rows start on 16 bytes and are padded to them.
__device__ const uint4* input_row(const Product& product, int index) {
  return reinterpret_cast<const uint4*>(static_cast<const char*>(product.input) +
                                        std::int64_t{index} * product.input_pitch);
}

/// The experts start beside these kernels, and read the plan at once. Before the up phase, it may still be unfinished.
__device__ void follow_previous_kernel(Phase phase) {
  if (phase == kDownPhase) let_next_kernel_start();
  wait_for_previous_kernel();
  if (phase == kUpPhase) let_next_kernel_start();
}

__device__ void reorder(const Bank& bank, Phase phase, int pair, uint4* staged) {
  const Product& product = bank.products[phase];
  const Operand& operand = product.operand;
  const int row = bank.row_of_pair[pair];
  if (row < 0) return;
  const int expert = bank.lookup.any() ? bank.lookup.expert_of(pair / bank.top_k, pair % bank.top_k) : 0;
  const uint4* from = input_row(product, product.input_of_row != nullptr ? product.input_of_row[row] : row);
  const auto* order = reinterpret_cast<const uint4*>(product.records.order + std::int64_t{expert} * operand.depth);
  for (int i = threadIdx.x * 2; i < operand.depth / 8; i += blockDim.x * 2) prefetch_to_l1(order + i);
#pragma unroll 4
  for (int i = threadIdx.x; i < ceil_div(product.depth, 8); i += blockDim.x) staged[i] = from[i];
  __syncthreads();

  auto* to = reinterpret_cast<uint4*>(operand.rows + std::int64_t{row} * operand.pitch);
#pragma unroll 4
  for (int i = threadIdx.x; i < operand.depth / 8; i += blockDim.x) to[i] = gather_eight(staged, order[i]);
}

/// A block for each pair.
__global__ void __launch_bounds__(kThreads)
    reorder_kernel(const __grid_constant__ Bank bank, Phase phase, LiveRows live) {
  extern __shared__ uint4 staged[];
  follow_previous_kernel(phase);
  live.for_each(bank.rows, blockIdx.x, gridDim.x, [&](int pair) {
    reorder(bank, phase, pair, staged);
    __syncthreads();
  });
}

/// `Warps` warps for each input row, which `pairs_per_row` pairs share.
template <DType Type, int Warps>
__device__ void round_row(const Bank& bank, Phase phase, int pairs_per_row, int unit, float* maxima) {
  const Product& product = bank.products[phase];
  const Operand& operand = product.operand;
  constexpr int kRowThreads = Warps * kWarpSize;
  const int thread = threadIdx.x % kRowThreads;
  const int index = product.input_of_row != nullptr ? unit : bank.row_of_pair[unit];
  if (index < 0) return;
  const int row = thread < pairs_per_row ? bank.row_of_pair[unit * pairs_per_row + thread] : kNone;

  const uint4* from = input_row(product, index);
  const int chunks = ceil_div(product.depth, 8);
  const auto for_each_chunk = [&](auto visit) {
#pragma unroll 4
    for (int chunk = thread; chunk < chunks; chunk += kRowThreads) {
      const uint4 bits = from[chunk];
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = chunk * 8 + i < product.depth ? load_float(&bits, Type, i) : 0;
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
  if (row >= 0) operand.scale_of_row[row] = scale;
  auto* to = reinterpret_cast<uint2*>(operand.rows + std::int64_t{index} * operand.pitch);
  for_each_chunk(
      [&, factor = 1 / scale](int chunk, const float(&values)[8]) { to[chunk] = eight_to_e4m3(values, factor); });
}

template <DType Type, int Warps>
__global__ void __launch_bounds__(kThreads)
    round_kernel(const __grid_constant__ Bank bank, Phase phase, int pairs_per_row, LiveRows live) {
  __shared__ float maxima[kThreads / kWarpSize];
  follow_previous_kernel(phase);
  constexpr int kRows = kThreads / kWarpSize / Warps;
  live.for_each(bank.rows / pairs_per_row, blockIdx.x * kRows + warp_index() / Warps, gridDim.x * kRows, [&](int unit) {
    round_row<Type, Warps>(bank, phase, pairs_per_row, unit, maxima);
    if constexpr (Warps > 1) __syncthreads();
  });
}

template <DType Type>
void launch_round(const Bank& bank, Phase phase, const LiveRows& live, Stream stream) {
  const Product& product = bank.products[phase];
  const int pairs_per_row = product.input_of_row == bank.token_of_row ? bank.top_k : 1;
  const int rows = bank.rows / pairs_per_row;
  constexpr int kWarps = kThreads / kWarpSize;
  if (product.depth <= 1024) {
    launch(round_kernel<Type, 1>, {dim3(ceil_div(live.at_once(rows, kWarpSize), kWarps)), kThreads}, stream, bank,
           phase, pairs_per_row, live);
  } else {
    launch(round_kernel<Type, kWarps>, {dim3(live.at_once(rows, kThreads)), kThreads}, stream, bank, phase,
           pairs_per_row, live);
  }
}

}  // namespace

void prepare_operands() {
  static_assert(2 * kMaxOrderedDepth <= kLeastSharedBytes);
  check(cudaFuncSetAttribute(reorder_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 2 * kMaxOrderedDepth),
        "reserve shared memory for act-order");
}

void launch_operand(const Bank& bank, Phase phase, const LiveRows& live, Stream stream) {
  const Product& product = bank.products[phase];
  if (product.records.order != nullptr) {
    const std::size_t bytes = round_up(product.depth, 8) * 2;
    // A block's loads wait for each other, so many rows go faster with more and smaller blocks.
    constexpr int kManyRows = 1024;
    const int threads =
        bank.rows < kManyRows ? kThreads : std::clamp(round_up(product.depth / 32, kWarpSize), 64, kThreads);
    launch(reorder_kernel, {dim3(live.at_once(bank.rows, threads)), threads, bytes}, stream, bank, phase, live);
  } else if (product.operand.source == DType::kBF16) {
    launch_round<DType::kBF16>(bank, phase, live, stream);
  } else {
    launch_round<DType::kF16>(bank, phase, live, stream);
  }
}

}  // namespace moiety::cuda
