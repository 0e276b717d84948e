// Finds tokens' adapters on the GPU, where the host has not seen the ids, and reports the bad ones.
#pragma once

#include "backends/cuda/arch/warp.cuh"
#include "core/lookup.hpp"

namespace moiety::cuda {

/// Whether every request of `seg_indptr` lies in order within the batch. All lanes of a warp call it together.
__device__ __forceinline__ bool check_segments(const SlotLookup& slots, FaultFlags* faults) {
  if (!slots.req_to_lora) return true;
  bool valid = true;
#pragma unroll 1
  for (int request = lane_index(); request < slots.req_to_lora.rows; request += kWarpSize) {
    valid &= slots.is_segment(slots.seg_indptr.index(request), slots.seg_indptr.index(request + 1));
  }
  if (!valid) report(faults, kBadAdapterId);
  return __all_sync(kAllLanes, valid);
}

/// A slot, kNone or kInvalid. `segments_valid` is what `check_segments` returned.
__device__ __forceinline__ int check_slot(const SlotLookup& slots, bool segments_valid, std::int64_t token,
                                          FaultFlags* faults) {
  const int slot = !segments_valid && slots.is_in_bad_segment(token) ? kInvalid : slots.slot_of(token);
  if (slot == kInvalid) report(faults, kBadAdapterId);
  return slot;
}

}  // namespace moiety::cuda
