#include "backends/cuda/lora/lora.hpp"
#include "backends/cuda/lora/low_rank.cuh"
#include "backends/cuda/params/checked_slots.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {
namespace {

constexpr int kThreads = 256;

__device__ Row row_of(const TensorView& pairs, std::int64_t token, int choice) {
  return {pairs.data, pairs.dtype, token * pairs.strides[0] + choice * pairs.strides[1], pairs.strides[2]};
}

// One block for each pair of a token and one of its experts.
__global__ void __launch_bounds__(kThreads) add_lora_kernel(const __grid_constant__ LoraUpdate update) {
  const std::int64_t token = blockIdx.x;
  const auto choice = static_cast<int>(blockIdx.y);
  let_next_kernel_start();
  wait_for_previous_kernel();

  const int slot = check_slot(update.slots, check_segments(update.slots, update.faults), token, update.faults);
  const int expert = update.experts.ids ? update.experts.expert_of(token, choice) : 0;
  const auto& strides = update.values.strides;
  float* values = static_cast<float*>(update.values.data) + token * strides[0] + choice * strides[1];
  if (expert == kInvalid) report(update.faults, kBadExpertId);
  if (slot == kInvalid || expert == kInvalid) {
    for (int i = threadIdx.x; i < update.values.shape[2]; i += kThreads) values[i * strides[2]] = NAN;
  }
  if (slot < 0 || expert < 0) return;
  const Factors factors = update.factors[slot];
  const LowRank map{factors,
                    update.factor_dtype,
                    expert,
                    update.slots.rank_of(slot, factors.rank),
                    static_cast<int>(update.input.shape[2]),
                    static_cast<int>(update.values.shape[2])};
  if (map.rank == 0) return;

  const float weight = update.input_weights ? update.input_weights.value(token, choice) : 1;
  apply_low_rank(map, row_of(update.input, token, choice),
                 [&](int i, float term) { values[i * strides[2]] = fmaf(weight, term, values[i * strides[2]]); });
}

}  // namespace

void add_lora(const LoraUpdate& update) {
  if (update.factors == nullptr || !update.slots.any() || update.values.elements() == 0) return;
  const DeviceGuard guard(update.values.device.index);
  const dim3 pairs(static_cast<unsigned>(update.values.shape[0]), static_cast<unsigned>(update.values.shape[1]));
  launch(add_lora_kernel, {pairs, kThreads}, update.stream, update);
}

}  // namespace moiety::cuda
