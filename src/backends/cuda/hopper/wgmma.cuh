// Hopper's warpgroup multiply, for every width that a tile can have.
#pragma once

#include <cstdint>

#include "moiety/tensor.hpp"

namespace moiety::cuda::ptx {

/// Describes an operand tile (see `swizzled`). Adding bytes / 16 to it moves it.
__device__ __forceinline__ std::uint64_t descriptor(std::uint32_t tile) {
  constexpr std::uint64_t kSwizzle128 = 1ULL << 62;
  constexpr std::uint64_t kEightRowsApart = (1024ULL / 16) << 32;
  return (tile & 0x3FFFF) / 16 | 1ULL << 16 | kEightRowsApart | kSwizzle128;
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Stops the compiler from moving uses of the first `Count` sums across a fence or a wait.
template <int Count, int Size>
__device__ __forceinline__ void pin(float (&sums)[Size]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

/// d[64, N] = a[64, 16] b[N, 16]^T, plus d if `accumulate`. A thread holds N / 2 sums, the first ones of `d`.
template <int N>
struct Wgmma;

// clang-format off
#define MOIETY_NAMES_8 "%3,%4,%5,%6"
#define MOIETY_NAMES_16 MOIETY_NAMES_8 ",%7,%8,%9,%10"
#define MOIETY_NAMES_24 MOIETY_NAMES_16 ",%11,%12,%13,%14"
#define MOIETY_NAMES_32 MOIETY_NAMES_24 ",%15,%16,%17,%18"
#define MOIETY_NAMES_40 MOIETY_NAMES_32 ",%19,%20,%21,%22"
#define MOIETY_NAMES_48 MOIETY_NAMES_40 ",%23,%24,%25,%26"
#define MOIETY_NAMES_56 MOIETY_NAMES_48 ",%27,%28,%29,%30"
#define MOIETY_NAMES_64 MOIETY_NAMES_56 ",%31,%32,%33,%34"
#define MOIETY_NAMES_72 MOIETY_NAMES_64 ",%35,%36,%37,%38"
#define MOIETY_NAMES_80 MOIETY_NAMES_72 ",%39,%40,%41,%42"
#define MOIETY_NAMES_88 MOIETY_NAMES_80 ",%43,%44,%45,%46"
#define MOIETY_NAMES_96 MOIETY_NAMES_88 ",%47,%48,%49,%50"
#define MOIETY_NAMES_104 MOIETY_NAMES_96 ",%51,%52,%53,%54"
#define MOIETY_NAMES_112 MOIETY_NAMES_104 ",%55,%56,%57,%58"
#define MOIETY_NAMES_120 MOIETY_NAMES_112 ",%59,%60,%61,%62"
#define MOIETY_NAMES_128 MOIETY_NAMES_120 ",%63,%64,%65,%66"
#define MOIETY_NAMES_136 MOIETY_NAMES_128 ",%67,%68,%69,%70"
#define MOIETY_NAMES_144 MOIETY_NAMES_136 ",%71,%72,%73,%74"
#define MOIETY_NAMES_152 MOIETY_NAMES_144 ",%75,%76,%77,%78"
#define MOIETY_NAMES_160 MOIETY_NAMES_152 ",%79,%80,%81,%82"
#define MOIETY_NAMES_168 MOIETY_NAMES_160 ",%83,%84,%85,%86"
#define MOIETY_NAMES_176 MOIETY_NAMES_168 ",%87,%88,%89,%90"
#define MOIETY_NAMES_184 MOIETY_NAMES_176 ",%91,%92,%93,%94"
#define MOIETY_NAMES_192 MOIETY_NAMES_184 ",%95,%96,%97,%98"
#define MOIETY_NAMES_200 MOIETY_NAMES_192 ",%99,%100,%101,%102"
#define MOIETY_NAMES_208 MOIETY_NAMES_200 ",%103,%104,%105,%106"
#define MOIETY_NAMES_216 MOIETY_NAMES_208 ",%107,%108,%109,%110"
#define MOIETY_NAMES_224 MOIETY_NAMES_216 ",%111,%112,%113,%114"
#define MOIETY_NAMES_232 MOIETY_NAMES_224 ",%115,%116,%117,%118"
#define MOIETY_NAMES_240 MOIETY_NAMES_232 ",%119,%120,%121,%122"
#define MOIETY_NAMES_248 MOIETY_NAMES_240 ",%123,%124,%125,%126"
#define MOIETY_NAMES_256 MOIETY_NAMES_248 ",%127,%128,%129,%130"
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
#define MOIETY_WGMMA_ASM(N, TYPES)                                                                      \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %2, 0; wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPES \
               " {" MOIETY_NAMES_##N "}, %0, %1, add, 1, 1, 0, 0; }"                                    \
               : "+l"(a), "+l"(b), "+r"(accumulate), MOIETY_SUMS_##N)
#define MOIETY_WGMMA(N)                                                                                 \
  template <>                                                                                           \
  struct Wgmma<N> {                                                                                     \
    template <DType Type, int Size>                                                                     \
    __device__ __forceinline__ static void run(float (&d)[Size], std::uint64_t a, std::uint64_t b, int accumulate) { \
      if constexpr (Type == DType::kBF16) MOIETY_WGMMA_ASM(N, "bf16.bf16");                             \
      else MOIETY_WGMMA_ASM(N, "f16.f16");                                                              \
    }                                                                                                   \
  };
MOIETY_WGMMA(8) MOIETY_WGMMA(16) MOIETY_WGMMA(24) MOIETY_WGMMA(32) MOIETY_WGMMA(40) MOIETY_WGMMA(48)
MOIETY_WGMMA(56) MOIETY_WGMMA(64) MOIETY_WGMMA(72) MOIETY_WGMMA(80) MOIETY_WGMMA(88) MOIETY_WGMMA(96)
MOIETY_WGMMA(104) MOIETY_WGMMA(112) MOIETY_WGMMA(120) MOIETY_WGMMA(128) MOIETY_WGMMA(136) MOIETY_WGMMA(144)
MOIETY_WGMMA(152) MOIETY_WGMMA(160) MOIETY_WGMMA(168) MOIETY_WGMMA(176) MOIETY_WGMMA(184) MOIETY_WGMMA(192)
MOIETY_WGMMA(200) MOIETY_WGMMA(208) MOIETY_WGMMA(216) MOIETY_WGMMA(224) MOIETY_WGMMA(232) MOIETY_WGMMA(240)
MOIETY_WGMMA(248) MOIETY_WGMMA(256)
// clang-format on

}  // namespace moiety::cuda::ptx
