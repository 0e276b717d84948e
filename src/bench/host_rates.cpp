#include "bench/host_rates.hpp"

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "bench/timing.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace moiety::bench {
namespace {

constexpr std::int64_t kLineBytes = 64;
constexpr int kSteps = 1 << 18;
constexpr int kChains = 12;  // enough independent sums to hide an instruction's latency

// Other programs only ever slow a peak down, so the best of a few runs is the measure.
double least_time(const std::function<void()>& work) {
  const Timer timer = wall_timer(work);
  return std::min({timer(), timer(), timer(), timer(), timer()});
}

template <class T>
void keep(const T& value) {
  asm volatile("" : : "m"(value));
}

// Reads one byte of each cache line, from several places at once: a core's prefetchers follow several streams.
void read_lines(const std::uint8_t* data, std::int64_t bytes, int streams) {
  const std::int64_t stream_bytes = bytes / streams;
  unsigned sum = 0;
  for (std::int64_t offset = 0; offset < stream_bytes; offset += kLineBytes) {
    for (int stream = 0; stream < streams; ++stream) sum += data[stream * stream_bytes + offset];
  }
  keep(sum);
}

double read_bandwidth(int threads, std::size_t most_bytes) {
  std::int64_t wanted = 512 << 20;
#ifdef _SC_LEVEL3_CACHE_SIZE
  wanted = std::max<std::int64_t>(wanted, 8 * sysconf(_SC_LEVEL3_CACHE_SIZE));
#endif
  const std::int64_t share = std::min<std::int64_t>(wanted, most_bytes) / threads;
  const Tensor buffer(DType::kU8, {}, {threads, share});
  auto* data = static_cast<std::uint8_t*>(buffer.view().data);
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) std::memset(data + thread * share, 1, share);

  double best = 0;
  for (const int streams : {1, 7}) {
    const double time = least_time([&] {
#pragma omp parallel for num_threads(threads)
      for (int thread = 0; thread < threads; ++thread) read_lines(data + thread * share, share, streams);
    });
    best = std::max(best, buffer.bytes() / time);
  }
  return best;
}

// A macro, because a template cannot take its target instruction set from its arguments.
#define MOIETY_REPEAT_STEP(lanes, step)                                 \
  using Vector [[gnu::vector_size(4 * (lanes))]] = float;               \
  volatile float opaque = 0.5F;                                         \
  const Vector factor = Vector{} + opaque;                              \
  Vector sums[kChains];                                                 \
  for (Vector & sum : sums) sum = Vector{} + opaque;                    \
  for (int i = 0; i < kSteps; ++i) {                                    \
    _Pragma("GCC unroll 12") for (Vector & sum : sums) sum = (step);    \
  }                                                                     \
  Vector total{};                                                       \
  _Pragma("GCC unroll 12") for (const Vector& sum : sums) total += sum; \
  keep(total)

void portable_steps() { MOIETY_REPEAT_STEP(4, sum * factor + factor); }

#ifdef __x86_64__
[[gnu::target("avx2,fma")]] void avx2_steps() { MOIETY_REPEAT_STEP(8, _mm256_fmadd_ps(sum, factor, factor)); }

[[gnu::target("avx512f")]] void avx512_steps() { MOIETY_REPEAT_STEP(16, _mm512_fmadd_ps(sum, factor, factor)); }

[[gnu::target("avx512f,avx512bf16")]] void avx512_bf16_steps() {
  MOIETY_REPEAT_STEP(16, _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(factor), reinterpret_cast<__m512bh>(factor)));
}
#endif

struct Instruction {
  const char* name;
  int multiply_adds;
  void (*steps)();
};

std::vector<Instruction> usable_instructions([[maybe_unused]] DType dtype) {
  std::vector<Instruction> usable{{"portable multiplies and adds", 4, portable_steps}};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) usable.push_back({"AVX2 FMA", 8, avx2_steps});
  if (__builtin_cpu_supports("avx512f")) usable.push_back({"AVX-512 FMA", 16, avx512_steps});
  if (__builtin_cpu_supports("avx512bf16") && dtype == DType::kBF16) {
    usable.push_back({"AVX-512 BF16", 32, avx512_bf16_steps});
  }
#endif
  return usable;
}

}  // namespace

Rates measure_host_rates(DType dtype, int threads, std::size_t most_bytes) {
  Rates rates{.bytes_per_us = read_bandwidth(threads, most_bytes)};
  for (const Instruction& instruction : usable_instructions(dtype)) {
    // Each thread times itself: a run is shorter than the wait for a thread that another program has displaced.
    double rate = 0;
#pragma omp parallel num_threads(std::min(threads, omp_get_num_procs())) reduction(+ : rate)
    rate += 2.0 * instruction.multiply_adds * kChains * kSteps / least_time(instruction.steps);
    if (rate > rates.operations_per_us) {
      rates.operations_per_us = rate;
      rates.matrix_source = instruction.name;
    }
  }
  return rates;
}

}  // namespace moiety::bench
