#include <algorithm>

#include "backends/cuda/backward/order.hpp"
#include "backends/cuda/params/checked_slots.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {
namespace {

constexpr int kKeyThreads = 256;
// A pair's key has its expert in the high half, and its bin in the low one.
constexpr std::uint32_t kSkipped = ~0U;
constexpr std::uint32_t kBadAdapter = 0x8000;

struct OrderParams {
  ExpertLookup lookup;
  int top_k;
  int pairs;
  int* token_of_row;
  int* pair_of_row;
  int* row_of_pair;
  Strided weights;
  float scale;
  RowOrder order;
};

__global__ void __launch_bounds__(kKeyThreads)
    keys_kernel(const __grid_constant__ OrderParams params, const __grid_constant__ SlotLookup slots,
                FaultFlags* faults) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const bool segments_valid = check_segments(slots, faults);
  const int pair = blockIdx.x * kKeyThreads + threadIdx.x;
  if (pair >= round_up(params.pairs, 4)) return;
  const int token = pair / params.top_k;
  const int expert = pair >= params.pairs  ? kNone
                     : params.lookup.any() ? params.lookup.expert_of(token, pair % params.top_k)
                                           : 0;
  const int slot = expert >= 0 && slots.any() ? check_slot(slots, segments_valid, token, faults) : kNone;
  params.order.keys[pair] = expert < 0 ? kSkipped : expert << 16 | (slot == kInvalid ? kBadAdapter : slot + 1);
}

/// A counting sort of one expert's pairs. Each warp walks its own run of the keys twice: it counts its pairs in each
/// bin, and then places them after those of the warps before it.
class ExpertSorter {
 public:
  __device__ ExpertSorter(const OrderParams& params, int* counts)
      : params_(params), bins_(params.order.bins), counts_(counts), starts_(counts + warps() * bins_) {}

  __device__ void run() const {
    for (int i = threadIdx.x; i < (warps() + 1) * bins_ + 1; i += blockDim.x) counts_[i] = 0;
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();
    count();
    __syncthreads();
    for (int bin = threadIdx.x; bin < bins_; bin += blockDim.x) sum_warps(bin);
    __syncthreads();
    if (warp_index() == 0) sum_bins();
    __syncthreads();
    place();
    __syncthreads();
    weigh();
  }

 private:
  __device__ static int warps() { return blockDim.x / kWarpSize; }
  __device__ static bool is_own(std::uint32_t key) { return key >> 16 == blockIdx.x; }
  __device__ static int bin_of(std::uint32_t key) { return key & (kBadAdapter - 1); }
  __device__ int& count_of(std::uint32_t key) const { return counts_[warp_index() * bins_ + bin_of(key)]; }

  /// Calls visit(pair, key) in all lanes together.
  template <class Visit>
  __device__ void for_each_key(Visit visit) const {
    constexpr int kInFlight = 4;
    const int fours = ceil_div(params_.pairs, 4);
    const int each = round_up(ceil_div(fours, warps()), kWarpSize);
    const int end = min((warp_index() + 1) * each, fours);
    for (int first = warp_index() * each; first < end; first += kInFlight * kWarpSize) {
      uint4 keys[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int four = first + i * kWarpSize + lane_index();
        keys[i] = four < end ? reinterpret_cast<const uint4*>(params_.order.keys)[four]
                             : uint4{kSkipped, kSkipped, kSkipped, kSkipped};
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int pair = 4 * (first + i * kWarpSize + lane_index());
        visit(pair, keys[i].x), visit(pair + 1, keys[i].y), visit(pair + 2, keys[i].z), visit(pair + 3, keys[i].w);
      }
    }
  }

  __device__ void count() const {
    int earlier = 0;
    for_each_key([&](int /*pair*/, std::uint32_t key) {
      earlier += key >> 16 < blockIdx.x;
      if (is_own(key)) atomicAdd(&count_of(key), 1);
    });
    earlier = __reduce_add_sync(kAllLanes, earlier);
    if (lane_index() == 0) atomicAdd(starts_, earlier);
  }

  __device__ void sum_warps(int bin) const {
    int rows = 0;
    for (int warp = 0; warp < warps(); ++warp) {
      const int own = counts_[warp * bins_ + bin];
      counts_[warp * bins_ + bin] = rows;
      rows += own;
    }
    starts_[bin + 1] = rows;
  }

  __device__ void sum_bins() const {
    int row = 0;
    for (int first = 0; first <= bins_; first += kWarpSize) {
      const int bin = first + lane_index();
      row += inclusive_sum(bin <= bins_ ? starts_[bin] : 0);
      if (bin <= bins_) starts_[bin] = params_.order.first_rows[blockIdx.x * (bins_ + 1) + bin] = row;
      row = last_lane(row);
    }
  }

  __device__ void place() const {
    for_each_key([&](int pair, std::uint32_t key) {
      const unsigned own = __ballot_sync(kAllLanes, is_own(key));
      if (is_own(key)) {
        const unsigned alike = __match_any_sync(own, bin_of(key));
        const int before = __popc(alike & ((1U << lane_index()) - 1));
        const int row = starts_[bin_of(key)] + count_of(key) + before;
        __syncwarp(own);
        if (before == 0) count_of(key) += __popc(alike);
        params_.token_of_row[row] = pair / params_.top_k;
        params_.pair_of_row[row] = pair;
        params_.row_of_pair[pair] = (key & kBadAdapter) != 0 ? kInvalid : row;
      }
      __syncwarp();
    });
  }

  __device__ void weigh() const {
    for (int row = starts_[0] + threadIdx.x; row < starts_[bins_]; row += blockDim.x) {
      const int pair = params_.pair_of_row[row];
      params_.order.weight_of_row[row] =
          params_.scale * (params_.weights ? params_.weights.value(pair / params_.top_k, pair % params_.top_k) : 1);
    }
  }

  const OrderParams& params_;
  const int bins_;
  int* const counts_;  // [warps, bins]
  int* const starts_;  // [bins + 1]
};

__global__ void __launch_bounds__(1024) order_kernel(const __grid_constant__ OrderParams params) {
  extern __shared__ int counts[];
  ExpertSorter(params, counts).run();
}

}  // namespace

void launch_order_rows(const ExpertSet& set, const SlotLookup& slots, const Strided& weights, float scale,
                       FaultFlags* faults, const RowOrder& order, Stream stream) {
  const OrderParams params{set.lookup, set.top_k, set.rows, set.token_of_row, set.pair_of_row, set.row_of_pair,
                           weights,    scale,     order};
  launch(keys_kernel, {dim3(ceil_div(round_up(set.rows, 4), kKeyThreads)), kKeyThreads}, stream, params, slots, faults);
  constexpr int kMostCounts = (48 << 10) / sizeof(int) - 1;
  const int warps = std::min({kWarpSize, kMostCounts / order.bins - 1, ceil_div(set.rows, 4 * kWarpSize)});
  launch(order_kernel, {dim3(set.experts), warps * kWarpSize, ((warps + 1) * order.bins + 1) * sizeof(int)}, stream,
         params);
}

}  // namespace moiety::cuda
