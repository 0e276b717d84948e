// The adapter pool as kernels see it: tables at a fixed address on the layer's device, indexed by slot.
#pragma once

#include <cstdint>

#include "core/lookup.hpp"

namespace moiety {

/// One adapter's factors for one target, in the experts' dtype. Strides count elements; the last axis is contiguous.
/// On a GPU, addresses and strides are multiples of 16 bytes. What lies past a row's end or past `rank` is not used.
struct alignas(16) Factors {
  const void* a = nullptr;           // [E, rank, in]
  const void* b = nullptr;           // [E, out, rank]
  std::int64_t a_expert_stride = 0;  // 0 when all experts share it
  std::int64_t b_expert_stride = 0;
  std::int32_t a_row_stride = 0;
  std::int32_t b_row_stride = 0;
  std::int32_t rank = 0;  // 0 when the adapter leaves this target alone
  float scale = 0;
};

/// Whether one shrink serves both gate and up.
MOIETY_HOST_DEVICE inline bool shrinks_once(const Factors& gate, const Factors& up) {
  return gate.a == up.a && gate.rank == up.rank && gate.scale == up.scale &&
         gate.a_expert_stride == up.a_expert_stride && gate.a_row_stride == up.a_row_stride &&
         gate.b_row_stride == up.b_row_stride;
}

/// Each points at [slots] entries, or is null where the experts have no such matrix or the layer has no pool.
struct ExpertFactors {
  const Factors* gate = nullptr;
  const Factors* up = nullptr;
  const Factors* down = nullptr;
};

}  // namespace moiety
