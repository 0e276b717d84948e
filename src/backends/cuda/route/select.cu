// The router's top-k: from a token's logits to its experts and their weights, by one warp.
#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/route/launches.hpp"
#include "backends/cuda/runtime/launch.cuh"
#include "backends/cuda/runtime/warm_icache.cuh"

namespace moiety::cuda {
namespace {

constexpr int kTokensPerBlock = 4;
constexpr unsigned kRemoved = 0;  // below the key of every float

// Most models need none of the options, and at one token a kernel without them saves misses in the instruction cache.
bool has_options(const SelectParams& params) {
  return params.logits.dtype != DType::kF32 || params.config.soft_cap > 0 || params.bias || params.selection_bias ||
         params.config.top_groups < params.config.groups || params.config.scoring == Scoring::kSparseMixer ||
         params.config.scoring == Scoring::kSqrtSoftplus || params.expert_scale;
}

// A lane holds the experts lane, lane + 32, and so on.
template <int kPerLane, bool kOptions>
class Selection {
 public:
  // One token's arrays, indexed by expert or by group.
  struct Shared {
    float logits[kPerLane * kWarpSize];
    unsigned keys[kPerLane * kWarpSize];
    unsigned group_keys[kPerLane * kWarpSize];
  };

  __device__ Selection(const SelectParams& params, Shared& shared)
      : params_(params), config_(params.config), shared_(shared) {}

  __device__ __forceinline__ void run(std::int64_t token, bool stores) {
    load_logits(token, stores);
    if (config_.scoring == Scoring::kSoftmax && !softmax_of_chosen()) prepare_softmax();
    make_keys();
    if (has_groups()) remove_groups();
    const int expert = choose();
    float weight = weight_of(expert);
    if (!has_choice() || !stores) return;
    if (kOptions && params_.expert_scale) weight = __fmul_rn(weight, params_.expert_scale.value(expert));
    params_.ids.set_index(token, lane_index(), expert);
    if (params_.weights) params_.weights.set_value(token, lane_index(), weight);
  }

 private:
  // Calls visit(i, expert) for each of this lane's places, even past the last expert.
  template <class Visit>
  static __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) visit(i, i * kWarpSize + lane_index());
  }

  __device__ __forceinline__ bool has_groups() const { return kOptions && config_.top_groups < config_.groups; }
  __device__ __forceinline__ bool is_mixer() const { return kOptions && config_.scoring == Scoring::kSparseMixer; }
  // A softmax that is renormalised over the chosen needs no sum over the others.
  __device__ __forceinline__ bool softmax_of_chosen() const {
    return config_.scoring == Scoring::kTopKSoftmax ||
           (!kOptions && config_.scoring == Scoring::kSoftmax && config_.renormalize);
  }
  // In the end, lane j holds the token's choice j.
  __device__ __forceinline__ bool has_choice() const { return lane_index() < params_.top_k; }

  // Branches on the type once, so that all the loads are in flight together.
  __device__ __forceinline__ void load(float (&values)[kPerLane], const Strided& from, std::int64_t start,
                                       std::int64_t stride) const {
    const auto gather = [&](auto& to, const auto* elements) {
      for_each([&](int i, int expert) {
        to[i] = expert < params_.experts ? __ldcg(elements + start + expert * stride) : 0;
      });
    };
    if (!kOptions || from.dtype == DType::kF32) return gather(values, static_cast<const float*>(from.data));
    std::uint16_t bits[kPerLane];
    gather(bits, static_cast<const std::uint16_t*>(from.data));
    for_each([&](int i, int) { values[i] = from.dtype == DType::kBF16 ? from_bf16(bits[i]) : from_f16(bits[i]); });
  }

  __device__ __forceinline__ void load_logits(std::int64_t token, bool stores) {
    const bool adapted = params_.adapted != nullptr && __ldcg(params_.adapted + token) != 0;
    load(logits_, params_.logits, params_.logits.offset(token, 0), params_.logits.column_stride);
    if (adapted) {
      const float* terms = params_.adapter_terms + token * params_.experts;
      for_each([&](int i, int expert) { logits_[i] += expert < params_.experts ? __ldcg(terms + expert) : 0; });
    }
    if (params_.kept_logits != nullptr && stores) {
      for_each([&](int i, int expert) {
        if (expert < params_.experts) params_.kept_logits[token * params_.experts + expert] = logits_[i];
      });
    }
    if (const float cap = config_.soft_cap; kOptions && cap > 0) {
      for_each([&](int i, int) { logits_[i] = __fmul_rn(cap, tanhf(logits_[i] / cap)); });
    }
    if (kOptions && params_.bias) {
      float bias[kPerLane];
      load(bias, params_.bias, 0, params_.bias.row_stride);
      for_each([&](int i, int) { logits_[i] += bias[i]; });
    }
    for_each([&](int i, int expert) {
      if (expert >= params_.experts) logits_[i] = -INFINITY;
      shared_.logits[expert] = logits_[i];
    });
    __syncwarp();
  }

  __device__ __forceinline__ void prepare_softmax() {
    float largest = -INFINITY;
    for_each([&](int i, int) { largest = fmaxf(largest, logits_[i]); });
    softmax_shift_ = warp_max(largest);
    float sum = 0;
    for_each([&](int i, int) { sum = __fadd_rn(sum, expf(logits_[i] - softmax_shift_)); });
    softmax_sum_ = warp_sum(sum);
  }

  __device__ __forceinline__ float score_of(float logit) const {
    if (config_.scoring == Scoring::kSoftmax) return expf(logit - softmax_shift_) / softmax_sum_;
    if (kOptions && config_.scoring == Scoring::kSqrtSoftplus) return sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
    return config_.scoring == Scoring::kSigmoid ? sigmoid(logit) : logit;
  }

  // Different logits can round to one score, so this ranks by logit, unless a bias or a group's sum needs the scores.
  __device__ __forceinline__ void make_keys() {
    const bool sums_groups = has_groups() && config_.group_score == GroupScore::kTopTwoSum;
    if ((kOptions && params_.selection_bias) || sums_groups) {
      float bias[kPerLane] = {};
      if (params_.selection_bias) load(bias, params_.selection_bias, 0, params_.selection_bias.row_stride);
      for_each([&](int i, int) { logits_[i] = __fadd_rn(score_of(logits_[i]), bias[i]); });
    }
    for_each([&](int i, int expert) { keys_[i] = expert < params_.experts ? order_key(logits_[i]) : kRemoved; });
  }

  __device__ __forceinline__ unsigned group_key(const unsigned* members, int size) const {
    unsigned best = kRemoved;
    unsigned second = kRemoved;
    for (int i = 0; i < size; ++i) {
      second = max(second, min(best, members[i]));
      best = max(best, members[i]);
    }
    if (config_.group_score == GroupScore::kMax || size == 1) return best;
    return order_key(value_of_key(best) + value_of_key(second));
  }

  __device__ __forceinline__ void remove_groups() {
    const int size = params_.experts / config_.groups;
    for_each([&](int i, int expert) { shared_.keys[expert] = keys_[i]; });
    __syncwarp();
#pragma unroll 1
    for (int group = lane_index(); group < config_.groups; group += kWarpSize) {
      shared_.group_keys[group] = group_key(shared_.keys + group * size, size);
    }
    __syncwarp();
    unsigned* kept = shared_.keys;
#pragma unroll 1
    for (int group = lane_index(); group < config_.groups; group += kWarpSize) {
      const unsigned own = shared_.group_keys[group];
      int better = 0;
      for (int other = 0; other < config_.groups; ++other) {
        const unsigned key = shared_.group_keys[other];
        better += key > own || (key == own && other < group);
      }
      kept[group] = better < config_.top_groups;
    }
    __syncwarp();
    for_each([&](int i, int expert) {
      if (expert < params_.experts && kept[expert / size] == 0) keys_[i] = kRemoved;
    });
  }

  // The weight of the round's winner among the experts that remain and lie near it.
  __device__ __forceinline__ float sparse_mixer_weight(int winner) const {
    const float top = shared_.logits[winner];
    float sum = 0;
    for_each([&](int i, int expert) {
      const float logit = shared_.logits[expert];
      const bool close = top - logit <= 2 * config_.jitter * fmaxf(fabsf(logit), top);
      if (close && keys_[i] != kRemoved && expert != winner) sum = __fadd_rn(sum, expf(logit - top));
    });
    return 1 / (1 + warp_sum(sum));
  }

  __device__ __forceinline__ int choose() {
    int choice = 0;
#pragma unroll 1
    for (int round = 0; round < params_.top_k; ++round) {
      unsigned best = kRemoved;
      unsigned best_expert = 0;
      for_each([&](int i, int expert) {
        if (keys_[i] > best) best_expert = expert;
        best = max(best, keys_[i]);
      });
      const bool has_top = best == __reduce_max_sync(kAllLanes, best);
      const auto winner = static_cast<int>(__reduce_min_sync(kAllLanes, has_top ? best_expert : ~0U));
      if (is_mixer()) {
        const float weight = sparse_mixer_weight(winner);
        if (lane_index() == round) mixer_weight_ = weight;
      }
      if (lane_index() == round) choice = winner;
      for_each([&](int i, int expert) { keys_[i] = expert == winner ? kRemoved : keys_[i]; });
    }
    return choice;
  }

  // The 1e-20 is DeepSeek's.
  __device__ __forceinline__ float normalized(float weight) const {
    const float sum = warp_sum(has_choice() ? weight : 0);
    return sum == 0 ? 0 : weight / (sum + 1e-20F);
  }

  __device__ __forceinline__ float weight_of(int expert) const {
    const float logit = shared_.logits[expert];
    if (softmax_of_chosen()) return normalized(expf(logit - warp_max(has_choice() ? logit : -INFINITY)));
    const float weight = is_mixer() ? mixer_weight_ : score_of(logit);
    return config_.renormalize ? normalized(weight) : weight;
  }

  const SelectParams& params_;
  const RouterConfig& config_;
  Shared& shared_;
  float logits_[kPerLane];  // until the keys are made
  unsigned keys_[kPerLane];
  float softmax_shift_ = 0;
  float softmax_sum_ = 1;
  float mixer_weight_ = 0;
};

__device__ __forceinline__ void prefetch_vector(const Strided& vector) {
  if (!vector) return;
#pragma unroll 1
  for (std::int64_t i = threadIdx.x * 8; i < vector.rows; i += blockDim.x * 8) {
    prefetch_to_l2(static_cast<const char*>(vector.data) + vector.offset(i, 0) * size_of(vector.dtype));
  }
}

template <int kPerLane, bool kOptions>
__global__ void __launch_bounds__(kTokensPerBlock* kWarpSize)
    select_kernel(const __grid_constant__ SelectParams params) {
  __shared__ typename Selection<kPerLane, kOptions>::Shared shared[kTokensPerBlock];
  let_next_kernel_start();
  if (kOptions && blockIdx.x == 0) {
    prefetch_vector(params.bias);
    prefetch_vector(params.selection_bias);
  }
  const std::int64_t token = std::int64_t{blockIdx.x} * kTokensPerBlock + warp_index();
  prefetch_parameter(params);
  warm_icache_then_run(params.warms_icache, [&](bool live) {
    if (token < params.logits.rows) Selection<kPerLane, kOptions>(params, shared[warp_index()]).run(token, live);
  });
}

template <int kPerLane>
auto kernel_for(const SelectParams& params) {
  return has_options(params) ? select_kernel<kPerLane, true> : select_kernel<kPerLane, false>;
}

}  // namespace

void launch_select(const SelectParams& params, Stream stream) {
  const int per_lane = ceil_div(params.experts, kWarpSize);
  const auto kernel = per_lane <= 4    ? kernel_for<4>(params)
                      : per_lane <= 8  ? kernel_for<8>(params)
                      : per_lane <= 16 ? kernel_for<16>(params)
                                       : select_kernel<kMaxExperts / kWarpSize, true>;
  const auto blocks = static_cast<unsigned>(ceil_div(params.logits.rows, kTokensPerBlock));
  launch(kernel, {dim3(blocks), kTokensPerBlock * kWarpSize}, stream, params);
}

}  // namespace moiety::cuda
