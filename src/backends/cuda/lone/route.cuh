// What each block reads of the batch for itself, in place of a plan.
#pragma once

#include "backends/cuda/lone/launches.hpp"
#include "backends/cuda/runtime/launch.cuh"
#include "backends/cuda/runtime/warp.cuh"

namespace moiety::cuda {

/// A local expert, kNone or kInvalid.
__device__ __forceinline__ int expert_of(const Job& job, LonePair pair) {
  return pair.bank == kRouted ? job.banks[kRouted].lookup.expert_of(0, pair.choice) : 0;
}

/// A slot, kNone or kInvalid. Its factors arrive together with the check that it is occupied.
__device__ __forceinline__ int slot_of(const Job& job, const Product& product) {
  const std::int64_t id = job.slots.id_of(0);
  if (id >= 0 && id < job.slots.slots && lane_index() < 4) {
    const Factors* table = product.factors[lane_index() / 2];
    if (table != nullptr)
      prefetch_to_l1(reinterpret_cast<const char*>(table + id + lane_index() % 2) - lane_index() % 2);
  }
  return job.slots.slot_of(0);
}

/// The call's first kernel lets the others start only after its own wait, so they may read the batch at once. Only a
/// fence drops what L1 holds of an earlier one. A barrier of the block must follow.
__device__ __forceinline__ void forget_earlier_batches() {
  if (threadIdx.x == 0) __threadfence();
}

}  // namespace moiety::cuda
