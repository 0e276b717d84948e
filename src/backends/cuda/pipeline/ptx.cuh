// Named wrappers for the instructions that the pipeline uses. Shared memory goes by its 32-bit address.
#pragma once

#include <cstdint>

#include "moiety/tensor.hpp"

namespace moiety::cuda::ptx {

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

/// An mbarrier. A wait names the parity of the round that must be over.
struct Barrier {
  std::uint64_t state;

  __device__ __forceinline__ std::uint32_t address() const { return shared_address(this); }
  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  __device__ __forceinline__ void arrive() {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address()) : "memory");
  }
  /// One arrival, once every lane has got here.
  __device__ __forceinline__ void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive();
  }
  /// This thread's arrival happens when its earlier `copy16` have landed.
  __device__ __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }
  __device__ __forceinline__ void wait(int parity) {
    asm volatile(
        "{ .reg .pred over; AGAIN: mbarrier.try_wait.parity.shared.b64 over, [%0], %1; @!over bra AGAIN; }" ::"r"(
            address()),
        "r"(parity)
        : "memory");
  }
};

__device__ __forceinline__ void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/// Writes 16 bytes: the first `bytes` from memory, then zeros. It touches all 16, unless `bytes` is 0.
/// It takes no cache policy: with one, ptxas 13.0 can emit an illegal instruction.
__device__ __forceinline__ void copy16(std::uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

__device__ __forceinline__ int load_acquire(const int* address) {
  int value;
  asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}
__device__ __forceinline__ void increment_release(int* address) {
  asm volatile("red.release.gpu.add.s32 [%0], 1;" ::"l"(address) : "memory");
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

/// Stores 8x8 matrices transposed. Lane 8m + i gives the address of row i of matrix m.
__device__ __forceinline__ void store_transposed(std::uint32_t row, std::uint32_t m0, std::uint32_t m1) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row), "r"(m0), "r"(m1)
               : "memory");
}
__device__ __forceinline__ void store_transposed(std::uint32_t row, std::uint32_t m0, std::uint32_t m1,
                                                 std::uint32_t m2, std::uint32_t m3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(m0), "r"(m1),
               "r"(m2), "r"(m3)
               : "memory");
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

/// An operand tile has rows of 128 bytes along K, whose 16-byte chunks are permuted against bank conflicts.
inline constexpr int kRowBytes = 128;
__device__ __forceinline__ std::uint32_t swizzled(int row, int chunk) {
  return row * kRowBytes + (chunk ^ (row & 7)) * 16;
}

}  // namespace moiety::cuda::ptx
