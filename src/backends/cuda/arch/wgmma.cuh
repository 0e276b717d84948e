// Hopper's warpgroup MMA, for every N that a tile can have.
#pragma once

#include <cstdint>

#include "moiety/tensor.hpp"

namespace moiety::cuda::arch {

/// The matrix descriptor of a k-tile in shared memory (see `swizzled`).
__device__ __forceinline__ std::uint64_t descriptor(std::uint32_t tile) {
  constexpr std::uint64_t kSwizzle128 = 1ULL << 62;
  constexpr std::uint64_t kEightRowsApart = (1024ULL / 16) << 32;
  return (tile & 0x3FFFF) / 16 | 1ULL << 16 | kEightRowsApart | kSwizzle128;
}

/// The descriptor of eight rows whose first is the unswizzled vector at `row`. The others overlap it, and give junk.
__device__ __forceinline__ std::uint64_t row_descriptor(std::uint32_t row) { return (row & 0x3FFFF) / 16 | 1ULL << 16; }

/// What to add to a descriptor to move it down by `rows`, and along K by `sixteens`. It counts in 16 bytes.
__device__ constexpr int descriptor_offset(int rows, int sixteens) { return rows * 8 + sixteens * 2; }

/// The same for weights. Transposed ones have a row for each input, and 64 rows for each m-tile.
template <bool Transposed>
__device__ constexpr int weight_offset(int rows, int sixteens) {
  return Transposed ? descriptor_offset(rows + 16 * sixteens, 0) : descriptor_offset(rows, sixteens);
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// wgmma writes its accumulators asynchronously, which the compiler does not know. This stops it from moving uses of
/// the first `Count` of them across a wgmma_fence or a wgmma_wait.
template <int Count, int Size>
__device__ __forceinline__ void pin(float (&sums)[Size]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

/// d[64, N] = a[64, 16] b[N, 16]^T, plus d if `accumulate`. A thread holds N / 2 sums, the first ones of `d`.
/// `a` is a descriptor, or this thread's registers of it. With E4M3, K is 32.
template <int N>
struct Wgmma;

// clang-format off
#define MOIETY_NAMES_8 "%0,%1,%2,%3"
#define MOIETY_NAMES_16 MOIETY_NAMES_8 ",%4,%5,%6,%7"
#define MOIETY_NAMES_24 MOIETY_NAMES_16 ",%8,%9,%10,%11"
#define MOIETY_NAMES_32 MOIETY_NAMES_24 ",%12,%13,%14,%15"
#define MOIETY_NAMES_40 MOIETY_NAMES_32 ",%16,%17,%18,%19"
#define MOIETY_NAMES_48 MOIETY_NAMES_40 ",%20,%21,%22,%23"
#define MOIETY_NAMES_56 MOIETY_NAMES_48 ",%24,%25,%26,%27"
#define MOIETY_NAMES_64 MOIETY_NAMES_56 ",%28,%29,%30,%31"
#define MOIETY_NAMES_72 MOIETY_NAMES_64 ",%32,%33,%34,%35"
#define MOIETY_NAMES_80 MOIETY_NAMES_72 ",%36,%37,%38,%39"
#define MOIETY_NAMES_88 MOIETY_NAMES_80 ",%40,%41,%42,%43"
#define MOIETY_NAMES_96 MOIETY_NAMES_88 ",%44,%45,%46,%47"
#define MOIETY_NAMES_104 MOIETY_NAMES_96 ",%48,%49,%50,%51"
#define MOIETY_NAMES_112 MOIETY_NAMES_104 ",%52,%53,%54,%55"
#define MOIETY_NAMES_120 MOIETY_NAMES_112 ",%56,%57,%58,%59"
#define MOIETY_NAMES_128 MOIETY_NAMES_120 ",%60,%61,%62,%63"
#define MOIETY_NAMES_136 MOIETY_NAMES_128 ",%64,%65,%66,%67"
#define MOIETY_NAMES_144 MOIETY_NAMES_136 ",%68,%69,%70,%71"
#define MOIETY_NAMES_152 MOIETY_NAMES_144 ",%72,%73,%74,%75"
#define MOIETY_NAMES_160 MOIETY_NAMES_152 ",%76,%77,%78,%79"
#define MOIETY_NAMES_168 MOIETY_NAMES_160 ",%80,%81,%82,%83"
#define MOIETY_NAMES_176 MOIETY_NAMES_168 ",%84,%85,%86,%87"
#define MOIETY_NAMES_184 MOIETY_NAMES_176 ",%88,%89,%90,%91"
#define MOIETY_NAMES_192 MOIETY_NAMES_184 ",%92,%93,%94,%95"
#define MOIETY_NAMES_200 MOIETY_NAMES_192 ",%96,%97,%98,%99"
#define MOIETY_NAMES_208 MOIETY_NAMES_200 ",%100,%101,%102,%103"
#define MOIETY_NAMES_216 MOIETY_NAMES_208 ",%104,%105,%106,%107"
#define MOIETY_NAMES_224 MOIETY_NAMES_216 ",%108,%109,%110,%111"
#define MOIETY_NAMES_232 MOIETY_NAMES_224 ",%112,%113,%114,%115"
#define MOIETY_NAMES_240 MOIETY_NAMES_232 ",%116,%117,%118,%119"
#define MOIETY_NAMES_248 MOIETY_NAMES_240 ",%120,%121,%122,%123"
#define MOIETY_NAMES_256 MOIETY_NAMES_248 ",%124,%125,%126,%127"
#define MOIETY_FOUR(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define MOIETY_SUMS_8 MOIETY_FOUR(0)
#define MOIETY_SUMS_16 MOIETY_SUMS_8, MOIETY_FOUR(4)
#define MOIETY_SUMS_24 MOIETY_SUMS_16, MOIETY_FOUR(8)
#define MOIETY_SUMS_32 MOIETY_SUMS_24, MOIETY_FOUR(12)
#define MOIETY_SUMS_40 MOIETY_SUMS_32, MOIETY_FOUR(16)
#define MOIETY_SUMS_48 MOIETY_SUMS_40, MOIETY_FOUR(20)
#define MOIETY_SUMS_56 MOIETY_SUMS_48, MOIETY_FOUR(24)
#define MOIETY_SUMS_64 MOIETY_SUMS_56, MOIETY_FOUR(28)
#define MOIETY_SUMS_72 MOIETY_SUMS_64, MOIETY_FOUR(32)
#define MOIETY_SUMS_80 MOIETY_SUMS_72, MOIETY_FOUR(36)
#define MOIETY_SUMS_88 MOIETY_SUMS_80, MOIETY_FOUR(40)
#define MOIETY_SUMS_96 MOIETY_SUMS_88, MOIETY_FOUR(44)
#define MOIETY_SUMS_104 MOIETY_SUMS_96, MOIETY_FOUR(48)
#define MOIETY_SUMS_112 MOIETY_SUMS_104, MOIETY_FOUR(52)
#define MOIETY_SUMS_120 MOIETY_SUMS_112, MOIETY_FOUR(56)
#define MOIETY_SUMS_128 MOIETY_SUMS_120, MOIETY_FOUR(60)
#define MOIETY_SUMS_136 MOIETY_SUMS_128, MOIETY_FOUR(64)
#define MOIETY_SUMS_144 MOIETY_SUMS_136, MOIETY_FOUR(68)
#define MOIETY_SUMS_152 MOIETY_SUMS_144, MOIETY_FOUR(72)
#define MOIETY_SUMS_160 MOIETY_SUMS_152, MOIETY_FOUR(76)
#define MOIETY_SUMS_168 MOIETY_SUMS_160, MOIETY_FOUR(80)
#define MOIETY_SUMS_176 MOIETY_SUMS_168, MOIETY_FOUR(84)
#define MOIETY_SUMS_184 MOIETY_SUMS_176, MOIETY_FOUR(88)
#define MOIETY_SUMS_192 MOIETY_SUMS_184, MOIETY_FOUR(92)
#define MOIETY_SUMS_200 MOIETY_SUMS_192, MOIETY_FOUR(96)
#define MOIETY_SUMS_208 MOIETY_SUMS_200, MOIETY_FOUR(100)
#define MOIETY_SUMS_216 MOIETY_SUMS_208, MOIETY_FOUR(104)
#define MOIETY_SUMS_224 MOIETY_SUMS_216, MOIETY_FOUR(108)
#define MOIETY_SUMS_232 MOIETY_SUMS_224, MOIETY_FOUR(112)
#define MOIETY_SUMS_240 MOIETY_SUMS_232, MOIETY_FOUR(116)
#define MOIETY_SUMS_248 MOIETY_SUMS_240, MOIETY_FOUR(120)
#define MOIETY_SUMS_256 MOIETY_SUMS_248, MOIETY_FOUR(124)
// The inputs' operand numbers follow the sums': B, the flag, then A.
#define MOIETY_HEAD(N, FLAG, TYPES) \
  "{ .reg .pred add; setp.ne.b32 add, %" #FLAG ", 0; wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" MOIETY_NAMES_##N "}, "
#define MOIETY_FROM_SHARED(N, B, FLAG, A, TYPES, TAIL) \
  asm volatile(MOIETY_HEAD(N, FLAG, TYPES) "%" #A ", %" #B ", add, 1, 1" TAIL "; }" \
               : MOIETY_SUMS_##N : "l"(b), "r"(accumulate), "l"(a))
#define MOIETY_FROM_REGISTERS(N, B, FLAG, A0, A1, A2, A3, TYPES) \
  asm volatile(MOIETY_HEAD(N, FLAG, TYPES) "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", add, 1, 1, 0; }" \
               : MOIETY_SUMS_##N : "l"(b), "r"(accumulate), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))
#define MOIETY_WGMMA(N, B, FLAG, A0, A1, A2, A3) \
  template <> \
  struct Wgmma<N> { \
    template <DType Type, bool TransposedA = false, int Size> \
    __device__ __forceinline__ static void run(float (&d)[Size], std::uint64_t a, std::uint64_t b, int accumulate) { \
      if constexpr (TransposedA && Type == DType::kBF16) MOIETY_FROM_SHARED(N, B, FLAG, A0, "k16.f32.bf16.bf16", ", 1, 0"); \
      else if constexpr (TransposedA) MOIETY_FROM_SHARED(N, B, FLAG, A0, "k16.f32.f16.f16", ", 1, 0"); \
      else if constexpr (Type == DType::kBF16) MOIETY_FROM_SHARED(N, B, FLAG, A0, "k16.f32.bf16.bf16", ", 0, 0"); \
      else MOIETY_FROM_SHARED(N, B, FLAG, A0, "k16.f32.f16.f16", ", 0, 0"); \
    } \
    template <DType Type, int Size> \
    __device__ __forceinline__ static void run(float (&d)[Size], const std::uint32_t (&a)[4], std::uint64_t b, int accumulate) { \
      if constexpr (Type == DType::kBF16) MOIETY_FROM_REGISTERS(N, B, FLAG, A0, A1, A2, A3, "k16.f32.bf16.bf16"); \
      else MOIETY_FROM_REGISTERS(N, B, FLAG, A0, A1, A2, A3, "k16.f32.f16.f16"); \
    } \
    template <int Size> \
    __device__ __forceinline__ static void run_e4m3(float (&d)[Size], std::uint64_t a, std::uint64_t b, int accumulate) { \
      MOIETY_FROM_SHARED(N, B, FLAG, A0, "k32.f32.e4m3.e4m3", ""); \
    } \
  };
MOIETY_WGMMA(8, 4, 5, 6, 7, 8, 9)
MOIETY_WGMMA(16, 8, 9, 10, 11, 12, 13)
MOIETY_WGMMA(24, 12, 13, 14, 15, 16, 17)
MOIETY_WGMMA(32, 16, 17, 18, 19, 20, 21)
MOIETY_WGMMA(40, 20, 21, 22, 23, 24, 25)
MOIETY_WGMMA(48, 24, 25, 26, 27, 28, 29)
MOIETY_WGMMA(56, 28, 29, 30, 31, 32, 33)
MOIETY_WGMMA(64, 32, 33, 34, 35, 36, 37)
MOIETY_WGMMA(72, 36, 37, 38, 39, 40, 41)
MOIETY_WGMMA(80, 40, 41, 42, 43, 44, 45)
MOIETY_WGMMA(88, 44, 45, 46, 47, 48, 49)
MOIETY_WGMMA(96, 48, 49, 50, 51, 52, 53)
MOIETY_WGMMA(104, 52, 53, 54, 55, 56, 57)
MOIETY_WGMMA(112, 56, 57, 58, 59, 60, 61)
MOIETY_WGMMA(120, 60, 61, 62, 63, 64, 65)
MOIETY_WGMMA(128, 64, 65, 66, 67, 68, 69)
MOIETY_WGMMA(136, 68, 69, 70, 71, 72, 73)
MOIETY_WGMMA(144, 72, 73, 74, 75, 76, 77)
MOIETY_WGMMA(192, 96, 97, 98, 99, 100, 101)
MOIETY_WGMMA(256, 128, 129, 130, 131, 132, 133)
// clang-format on

}  // namespace moiety::cuda::arch
