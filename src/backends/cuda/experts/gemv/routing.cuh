// What each warp reads of the batch for itself, in place of a plan. While weights stream, a round trip to L2 takes over
// a microsecond, so loads that do not depend on each other start together.
#pragma once

#include "backends/cuda/arch/sm80.cuh"
#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/experts/gemv/launches.hpp"

namespace moiety::cuda {

/// One element of a tensor's first row. It is loaded past L1, with no branch that would hold up the next load.
class Element {
 public:
  __device__ __forceinline__ Element(const Strided& tensor, int column) : dtype_(tensor.dtype) {
    const int bytes = dtype_ == DType::kI64 ? 8 : dtype_ == DType::kBF16 || dtype_ == DType::kF16 ? 2 : 4;
    asm volatile(
        "{ .reg .pred two, four, eight; setp.eq.s32 two, %4, 2; setp.ge.s32 four, %4, 4; setp.eq.s32 eight, %4, 8;"
        " @two ld.global.cg.b16 %0, [%3]; @four ld.global.cg.b32 %1, [%3]; @eight ld.global.cg.b32 %2, [%3 + 4]; }"
        : "+h"(half_), "+r"(low_), "+r"(high_)
        : "l"(static_cast<const char*>(tensor.data) + tensor.offset(0, column) * bytes), "r"(tensor ? bytes : 0)
        : "memory");
  }

  __device__ __forceinline__ std::int64_t index() const {
    return dtype_ == DType::kI64 ? std::int64_t{high_} << 32 | static_cast<std::uint32_t>(low_) : low_;
  }
  __device__ __forceinline__ float value() const {
    if (dtype_ == DType::kF32) return __int_as_float(low_);
    return dtype_ == DType::kBF16 ? load_float(&half_, DType::kBF16, 0) : load_float(&half_, DType::kF16, 0);
  }

 private:
  const DType dtype_;
  std::uint16_t half_ = 0;
  int low_ = 0;
  int high_ = 0;
};

/// A local expert, kNone or kInvalid. It reads through L1, so the caller must have waited for the previous kernel.
__device__ __forceinline__ int expert_of(const ExpertsParams& params, GemvPair pair) {
  const ExpertLookup& experts = params.sets[kRouted].lookup;
  return pair.set == kRouted ? experts.local(experts.ids.index(0, pair.choice)) : 0;
}

struct Route {
  int expert;
  std::int64_t adapter_id;
  float weight;
};

/// It needs no wait for the previous kernel. The batch and the pool's tables are written before the call's first
/// kernel, which lets the others start only after its own wait. But L1 may still hold their old lines. So this reads
/// the ids past L1, and its acquire load drops L1 for later reads: call it before any other read of them.
__device__ __forceinline__ Route read_route(const ExpertsParams& params, GemvPair pair, const Strided& weights = {}) {
  const ExpertLookup& experts = params.sets[kRouted].lookup;
  const Element expert(experts.ids, pair.choice);
  const Element adapter(params.slots.ids, 0);
  const Element weight(weights, pair.choice);
  arch::load_acquire(static_cast<const int*>(experts.ids.data));
  return {pair.set == kRouted ? experts.local(expert.index()) : 0,
          params.slots.ids ? adapter.index() : params.slots.id_of(0), weights ? weight.value() : 1};
}

/// The token's adapter on one GEMV.
struct GemvAdapter {
  int slot;              // or kNone or kInvalid
  Factors factors[2]{};  // the same twice for a single matrix; valid only with a slot

  __device__ __forceinline__ GemvAdapter(const ExpertsParams& params, const GemmParams& gemm, std::int64_t id) {
    // Most adapters lie in the slot of their id's number, so these loads need not wait for the directory's answer.
    if (id >= 0 && id < params.slots.pool.slots) load_factors(gemm, static_cast<int>(id));
    slot = params.slots.checked(id);
    if (slot >= 0 && slot != id) load_factors(gemm, slot);
  }

 private:
  __device__ __forceinline__ void load_factors(const GemmParams& gemm, int from_slot) {
    if (gemm.factors[0] == nullptr) return;
#pragma unroll
    for (int matrix = 0; matrix < 2; ++matrix) {
      const auto* from = reinterpret_cast<const uint4*>(gemm.factors[gemm.paired ? matrix : 0] + from_slot);
      uint4 chunks[sizeof(Factors) / 16];
#pragma unroll
      for (int i = 0; i < sizeof(Factors) / 16; ++i) chunks[i] = __ldcg(from + i);
      memcpy(&factors[matrix], chunks, sizeof(Factors));
    }
  }
};

}  // namespace moiety::cuda
