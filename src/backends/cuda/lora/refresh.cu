// Copies followed adapters into the pool again. Later kernels read factors before they wait for the previous kernel, so
// this one never lets the next start early.
#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/runtime/launch.cuh"
#include "core/refresh.hpp"

namespace moiety {
namespace cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kChunkColumns = 8;
// A longer batch uses most experts anyway, and every block would have to read its routing.
constexpr int kMaxSiftedPairs = 4096;

struct UsedExperts {
  unsigned bits[kMaxExperts / kWarpSize];
  std::int16_t list[kMaxExperts];  // in order
  int count;
};

__device__ void find_used_experts(const Refresh& refresh, int id, UsedExperts& used) {
  static_assert(kMaxExperts == kWarpSize * kWarpSize, "a word for each lane");
  if (warp_index() == 0) used.bits[lane_index()] = 0;
  __syncthreads();
  for (int pair = threadIdx.x; pair < refresh.expert_ids.rows * refresh.top_k; pair += kThreads) {
    const int expert = refresh.expert_of(pair, id);
    if (expert != kNone) atomicOr(&used.bits[expert / kWarpSize], 1U << expert % kWarpSize);
  }
  __syncthreads();
  if (warp_index() == 0) {
    unsigned bits = used.bits[lane_index()];
    int at = inclusive_sum(__popc(bits)) - __popc(bits);
    for (; bits != 0; bits &= bits - 1) used.list[at++] = lane_index() * kWarpSize + __ffs(bits) - 1;
    if (lane_index() == kWarpSize - 1) used.count = at;
  }
  __syncthreads();
}

__device__ void copy_chunk(const FollowedFactor& factor, DType dtype, int expert, int row, int chunk) {
  const auto& strides = factor.source_strides;
  float values[kChunkColumns];
#pragma unroll
  for (int i = 0; i < kChunkColumns; ++i) {
    const int column = chunk * kChunkColumns + i;
    const std::int64_t at = expert * strides[0] + row * strides[1] + column * strides[2];
    values[i] = column < factor.columns ? load_float(factor.source, factor.source_dtype, at) : 0;
  }
  uint4 packed;
#pragma unroll
  for (int i = 0; i < kChunkColumns; ++i) {
    dtype == DType::kBF16 ? store_float(&packed, DType::kBF16, i, values[i])
                          : store_float(&packed, DType::kF16, i, values[i]);
  }
  const int chunks = ceil_div(factor.columns, kChunkColumns);
  static_cast<uint4*>(factor.copy)[(std::int64_t{expert} * factor.rows + row) * chunks + chunk] = packed;
}

/// Neighbouring threads go along the axis that is closest together in the source. In PEFT's B that is the experts.
__device__ void copy_factor(const FollowedFactor& factor, DType dtype, const UsedExperts* used) {
  if (factor.experts == 1) used = nullptr;
  const unsigned experts = used != nullptr ? used->count : factor.experts;
  const unsigned rows = factor.rows;
  const unsigned chunks = ceil_div(factor.columns, kChunkColumns);
  const bool experts_first = factor.source_strides[0] == 1;
  const bool rows_first = factor.source_strides[1] == 1;
  for (unsigned item = blockIdx.x * kThreads + threadIdx.x; item < experts * rows * chunks;
       item += gridDim.x * kThreads) {
    const unsigned index = experts_first ? item % experts : item / (rows * chunks);
    const unsigned place = experts_first ? item / experts : item % (rows * chunks);
    const int expert = used != nullptr ? used->list[index] : index;
    if (expert >= factor.experts) continue;
    copy_chunk(factor, dtype, expert, rows_first ? place % rows : place / chunks,
               rows_first ? place / rows : place % chunks);
  }
}

/// Blocks (x, y) work on adapter y.
__global__ void __launch_bounds__(kThreads) refresh_kernel(const __grid_constant__ Refresh refresh, bool sifts) {
  __shared__ UsedExperts used;
  wait_for_previous_kernel();
  const int id = refresh.ids[blockIdx.y];
  const FollowedFactors* followed = refresh.find(id);
  if (followed == nullptr) return;
  if (sifts) find_used_experts(refresh, id, used);
#pragma unroll 1
  for (int i = 0; i < followed->count; ++i) {
    copy_factor(FollowedFactor(followed->factors[i]), refresh.dtype, sifts ? &used : nullptr);
  }
}

}  // namespace
}  // namespace cuda

void refresh_on_gpu(const Refresh& refresh, Device device, Stream stream) {
  const cuda::DeviceGuard guard(device.index);
  const int blocks = ceil_div(8 * cuda::device_info(device.index).sms, refresh.count);
  const bool sifts = refresh.expert_ids && refresh.expert_ids.rows * refresh.top_k <= cuda::kMaxSiftedPairs;
  cuda::launch(cuda::refresh_kernel, {dim3(blocks, refresh.count), cuda::kThreads}, stream, refresh, sifts);
}

}  // namespace moiety
