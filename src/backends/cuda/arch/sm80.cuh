// Wrappers of the PTX that every GPU from sm_80 on has. A few use a faster instruction where they are compiled for
// sm_90a. Shared memory goes by its 32-bit address.
#pragma once

#include <cstdint>

#include "moiety/tensor.hpp"

namespace moiety::cuda::arch {

/// Only the kernels that use wgmma are compiled for sm_90a.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kHopper = true;
#else
inline constexpr bool kHopper = false;
#endif

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

/// An mbarrier. Each time its count of arrivals is reached, it completes a round and starts the next. What a thread
/// wrote before it arrived is visible to the threads that have waited for that round.
struct Barrier {
  std::uint64_t state;

  __device__ __forceinline__ std::uint32_t address() const { return shared_address(this); }
  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  __device__ __forceinline__ void arrive() {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address()) : "memory");
  }
  /// One arrival for the whole warp. The __syncwarp puts every lane's earlier reads and writes before it.
  __device__ __forceinline__ void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive();
  }
  /// This thread arrives when its earlier cp.async have landed. It does not wait for them.
  __device__ __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }
  /// Returns once the latest round of this parity is complete. A new barrier counts as having completed a round of
  /// parity 1. A parity tells only two rounds apart, so no waiter may fall further behind.
  __device__ __forceinline__ void wait(int parity) {
    if constexpr (kHopper) {
      asm volatile(
          "{ .reg .pred over; AGAIN: mbarrier.try_wait.parity.shared.b64 over, [%0], %1; @!over bra AGAIN; }" ::"r"(
              address()),
          "r"(parity)
          : "memory");
    } else {
      // test_wait never suspends the warp, and spinning on it would slow the other warps' use of shared memory.
      asm volatile(
          "{ .reg .pred over; AGAIN: mbarrier.test_wait.parity.shared.b64 over, [%0], %1; @over bra DONE;"
          " nanosleep.u32 20; bra AGAIN; DONE: }" ::"r"(address()),
          "r"(parity)
          : "memory");
    }
  }
};

/// wgmma and TMA reach shared memory through the async proxy, which barriers alone do not order against ordinary stores
/// and cp.async. This fence must stand between such a write and the wgmma or TMA that depends on it.
__device__ __forceinline__ void fence_async_proxy() {
  if constexpr (kHopper) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// A named barrier: waits until `threads` threads of the block have reached it. __syncthreads uses number 0.
__device__ __forceinline__ void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/// Counts towards a named barrier without waiting.
__device__ __forceinline__ void arrive_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// These cp.async take no cache policy: with one, ptxas 13.0 can emit an illegal instruction. They all bypass L1.

/// Writes 16 bytes: from memory if they are `wanted`, and else zeros.
__device__ __forceinline__ void copy16(std::uint32_t to, const void* from, bool wanted = true) {
  asm volatile(
      "{ .reg .pred zeros; setp.eq.b32 zeros, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, zeros; }" ::"r"(
          to),
      "l"(from), "r"(int{wanted})
      : "memory");
}

/// Writes 16 bytes: the first `bytes` from memory, then zeros. It touches all 16, unless `bytes` is 0.
/// It takes ten instructions more than copy16.
__device__ __forceinline__ void copy_first(std::uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

/// Waits for all of this thread's cp.async. A thread must not exit before they have landed.
__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// As copy16, for a kernel that waits with commit groups and not with an mbarrier.
__device__ __forceinline__ void copy16_or_zeros(uint4* shared, const void* global, bool valid) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(static_cast<unsigned>(__cvta_generic_to_shared(shared))),
      "l"(__cvta_generic_to_global(global)), "r"(valid ? 16 : 0)
      : "memory");
}
__device__ __forceinline__ void commit_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
__device__ __forceinline__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// first + row * pitch, in one instruction. Left to itself the compiler keeps each offset in two registers, and adds it
/// with two instructions. But this one takes about eight cycles from the tensor cores, so a loop that runs beside a
/// busy mainloop should use `next_row`.
__device__ __forceinline__ const void* row_address(const void* first, std::uint32_t row, std::uint32_t pitch) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(first) : "r"(row), "r"(pitch));
  return first;
}

/// row + pitch, as an addition that the compiler cannot turn back into a multiplication.
__device__ __forceinline__ const void* next_row(const void* row, std::uint32_t pitch) {
  asm volatile(
      "{ .reg .b32 low, high; mov.b64 {low, high}, %0; add.cc.u32 low, low, %1; addc.u32 high, high, 0; mov.b64 %0, "
      "{low, high}; }"
      : "+l"(row)
      : "r"(pitch));
  return row;
}

/// A thread that reads a value left by `increment_release` also sees all that was written before the increment. The
/// hardware does that by dropping the SM's L1.
__device__ __forceinline__ int load_acquire(const int* address) {
  int value;
  asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}
__device__ __forceinline__ void increment_release(int* address) {
  asm volatile("red.release.gpu.add.s32 [%0], 1;" ::"l"(address) : "memory");
}

/// For what is not read again soon, so that it leaves L2 first.
__device__ __forceinline__ void store_streaming(void* to, uint4 bits) {
  asm("st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w)
      : "memory");
}
/// For an address from `row_address`, which the compiler no longer knows to be global.
__device__ __forceinline__ void store_global(const void* to, uint4 bits) {
  asm("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w)
      : "memory");
}
__device__ __forceinline__ void store_global(const void* to, float value) {
  asm("st.global.f32 [%0], %1;" ::"l"(to), "f"(value) : "memory");
}

/// These go to L2, and order nothing else. They suit values that are their own flags.
__device__ __forceinline__ void store_relaxed(float* to, float value) {
  asm volatile("st.relaxed.gpu.global.f32 [%0], %1;" ::"l"(to), "f"(value) : "memory");
}
__device__ __forceinline__ void store_relaxed(std::uint16_t* to, std::uint16_t bits) {
  asm volatile("st.relaxed.gpu.global.b16 [%0], %1;" ::"l"(to), "h"(bits) : "memory");
}

__device__ __forceinline__ std::uint32_t load_relaxed(const void* from) {
  std::uint32_t bits;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(bits) : "l"(from) : "memory");
  return bits;
}
__device__ __forceinline__ uint4 load16_relaxed(const uint4* from) {
  uint4 bits;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(from)
               : "memory");
  return bits;
}

/// a * b + c, on two 16-bit values at once.
template <DType Type>
__device__ __forceinline__ std::uint32_t fma_pairs(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  if constexpr (Type == DType::kBF16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  }
  return c;
}

template <DType Type>
__device__ __forceinline__ std::uint32_t pack(float low, float high) {
  std::uint32_t packed;
  if constexpr (Type == DType::kBF16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  }
  return packed;
}

__device__ __forceinline__ std::uint32_t transpose_8x8(std::uint32_t fragment) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(fragment));
  return fragment;
}

/// Stores 8x8 matrices transposed. place(m, i) is the address of row i of matrix m.
template <int Count, class Place>
__device__ __forceinline__ void store_transposed(const std::uint32_t (&matrices)[Count], Place place) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  if constexpr (!kHopper) {
#pragma unroll
    for (int m = 0; m < Count; ++m) {
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(place(m, lane / 4) + lane % 4 * 4), "r"(transpose_8x8(matrices[m]))
                   : "memory");
    }
  } else if constexpr (Count == 2) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(place(lane / 8 % 2, lane % 8)),
                 "r"(matrices[0]), "r"(matrices[1])
                 : "memory");
  } else {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(place(lane / 8, lane % 8)),
        "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
        : "memory");
  }
}

// Unlike fminf and fmaxf, these keep a NaN, so a clamp cannot turn one into a plausible number.
__device__ __forceinline__ float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ __forceinline__ float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ __forceinline__ float fast_tanh(float value) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

}  // namespace moiety::cuda::arch
