// The kernels that write and compare the processes' headers (core/agreement.hpp). Each waits for the previous kernel
// before it reads anything, since all of it may come from that kernel.
#include <algorithm>

#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/runtime/launch.cuh"
#include "backends/cuda/runtime/memory.hpp"
#include "core/agreement.hpp"

namespace moiety::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kStampThreads = 512;
constexpr int kColumnsOfWarp = 8 * kWarpSize;
constexpr std::int64_t kMaxBlocks = 1024;  // each ends with atomic additions to the same few words

__device__ void add(Fingerprint& sum, Fingerprint term) {
  if (term != 0) atomicAdd(reinterpret_cast<unsigned long long*>(&sum), term);
}

/// Every thread of the block calls it, and gets the block's sums in place of its own. The barriers lie between zeroing
/// the totals, adding to them and reading them.
template <int kCount>
__device__ void sum_over_block(Fingerprint (&sums)[kCount]) {
  __shared__ Fingerprint totals[kCount];
  if (threadIdx.x < kCount) totals[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      sums[i] += __shfl_xor_sync(kAllLanes, sums[i], distance);
    }
    if (lane_index() == 0) add(totals[i], sums[i]);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = totals[i];
}

__host__ __device__ std::int64_t pieces_of_row(const HashedValues& values) {
  return ceil_div(values.columns(), kColumnsOfWarp);
}

/// The grid's warps share out the pieces of all rows. Each calls visit(row, the piece's first column).
template <class Visit>
__device__ void for_each_piece(const HashedValues& values, Visit visit) {
  const std::int64_t pieces = pieces_of_row(values);
  for (std::int64_t piece = blockIdx.x * kWarps + warp_index(); piece < values.rows() * pieces;
       piece += gridDim.x * kWarps) {
    visit(piece / pieces, piece % pieces * kColumnsOfWarp);
  }
}

__global__ void __launch_bounds__(kThreads) fingerprint_kernel(const __grid_constant__ Fingerprinting work) {
  wait_for_previous_kernel();
  Fingerprint sum[1] = {};
  for_each_piece(work.values, [&](std::int64_t row, std::int64_t first) {
    sum[0] += work.values.sum(work.key, row, first + lane_index(), first + kColumnsOfWarp, kWarpSize);
  });
  sum_over_block(sum);
  if (threadIdx.x == 0) add(*work.sum, work.factor * sum[0]);
}

// One block.
__global__ void __launch_bounds__(kStampThreads) stamp_kernel(const __grid_constant__ Stamping stamping) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  static_assert(Stamping::kMostWeights * kSamples <= kStampThreads);
  const int items = stamping.items();
  Fingerprint sums[3] = {};
  if (threadIdx.x < stamping.weight_count * kSamples) sums[0] = stamping.sample_weights(threadIdx.x);
  for (int item = threadIdx.x; item < items; item += kStampThreads) {
    const Fingerprint sample = stamping.sample(item);
    const bool of_slices = stamping.topic_of(item) == Topic::kSliceAdapters;
    sums[1] += of_slices ? 0 : sample;
    sums[2] += of_slices ? sample : 0;
  }
  sum_over_block(sums);
  if (threadIdx.x == 0) stamping.write(sums[0], sums[1], sums[2]);
}

__global__ void __launch_bounds__(kThreads) batch_kernel(const __grid_constant__ BatchFingerprinting work) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  Fingerprint sums[3] = {};
  for_each_piece(work.input, [&](std::int64_t row, std::int64_t column) {
    const auto token = static_cast<int>(row);
    const auto first = static_cast<int>(column);
    if (!work.reads(token)) return;
    sums[0] += work.input_sum(token, first + lane_index(), first + kColumnsOfWarp, kWarpSize);
    if (first != 0) return;
    if (lane_index() == 0) sums[1] += work.adapter_term(token);
    if (lane_index() < work.top_k) sums[2] += work.routing_term(token, lane_index());
  });
  sum_over_block(sums);
  if (threadIdx.x != 0) return;
  add((*work.to)[Topic::kInput], sums[0]);
  add((*work.to)[Topic::kAdapterIds], sums[1]);
  add((*work.to)[Topic::kRouting], sums[2]);
}

// One warp, whose lanes divide the processes among them.
__global__ void compare_kernel(const __grid_constant__ Comparison comparison) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  std::uint32_t least = ~0U;
  std::uint32_t flags = 0;
  Fingerprint replicas[1] = {};
  for (int rank = lane_index(); rank < comparison.ranks; rank += kWarpSize) {
    least = min(least, comparison.precedence(rank));
    flags |= comparison.all[rank].flags;
    replicas[0] += comparison.all[rank][Topic::kReplicas];
  }
  least = __reduce_min_sync(kAllLanes, least);
  flags = __reduce_or_sync(kAllLanes, flags);
  sum_over_block(replicas);
  if (threadIdx.x == 0) comparison.conclude(least, flags, replicas[0]);
}

// Each thread looks at one token, and its warp fills those that are spoiled.
__global__ void __launch_bounds__(kThreads) spoil_kernel(const __grid_constant__ Spoiling spoiling) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const std::int64_t token = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const bool spoiled = token < spoiling.output.rows && spoiling.spoils(token);
  for (unsigned left = __ballot_sync(kAllLanes, spoiled); left != 0; left &= left - 1) {
    spoiling.fill(token - lane_index() + __ffs(left) - 1, lane_index(), kWarpSize);
  }
}

std::int64_t blocks_for(const HashedValues& values) {
  return std::min(ceil_div(values.rows() * pieces_of_row(values), kWarps), kMaxBlocks);
}

template <class Work>
void launch_blocks(void (*kernel)(Work), std::int64_t blocks, int threads, const KernelLaunch& on, const Work& work) {
  if (blocks == 0) return;
  const DeviceGuard guard(on.device.index);
  launch(kernel, {dim3(static_cast<unsigned>(blocks)), threads}, on.stream, work);
}

class CudaAgreement final : public AgreementKernels {
 public:
  void run(const Fingerprinting& work, const KernelLaunch& on) const override {
    launch_blocks(fingerprint_kernel, blocks_for(work.values), kThreads, on, work);
  }
  void run(const Stamping& stamping, const KernelLaunch& on) const override {
    launch_blocks(stamp_kernel, 1, kStampThreads, on, stamping);
  }
  void run(const BatchFingerprinting& work, const KernelLaunch& on) const override {
    launch_blocks(batch_kernel, blocks_for(work.input), kThreads, on, work);
  }
  void run(const Comparison& comparison, const KernelLaunch& on) const override {
    launch_blocks(compare_kernel, 1, kWarpSize, on, comparison);
  }
  void run(const Spoiling& spoiling, const KernelLaunch& on) const override {
    launch_blocks(spoil_kernel, ceil_div(spoiling.output.rows, kThreads), kThreads, on, spoiling);
  }

  std::shared_ptr<Notices> make_notices(Device device) const override {
    const DeviceGuard guard(device.index);
    const auto buffer = std::make_shared<PinnedBuffer>(sizeof(Notices));
    return {buffer, new (buffer->data()) Notices};
  }
};

}  // namespace
}  // namespace moiety::cuda

const moiety::AgreementKernels& moiety::cuda_agreement_kernels() {
  static const auto& kernels = *new cuda::CudaAgreement;
  return kernels;
}
