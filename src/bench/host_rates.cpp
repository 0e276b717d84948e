#include "bench/host_rates.hpp"

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <memory>
#include <vector>

#include "backends/cpu/isa.hpp"
#include "bench/timing.hpp"
#include "core/numeric.hpp"
#include "core/threads.hpp"

#ifdef __x86_64__
#include <immintrin.h>

#include "backends/cpu/kernels/amx_instructions.hpp"
#endif

namespace moiety::bench {
namespace {

constexpr std::int64_t kLineBytes = 64;
constexpr int kSteps = 1 << 18;
constexpr int kChains = 12;  // enough independent sums to hide an instruction's latency

// Other programs only ever slow a peak down, so the best of a few runs is the measure.
double least_time(const std::function<void()>& work) {
  const Timer timer = wall_timer(work);
  return std::min({timer(), timer(), timer()});
}

template <class T>
void keep(const T& value) {
  asm volatile("" : : "m"(value));
}

// Reads one byte of each cache line, from several places at once: a core's prefetchers follow several streams.
// Prefetching into the second cache keeps more lines in flight than loads do, and the layer's kernels use that.
template <int kStreams, std::int64_t kAheadBytes>
void read_lines(const std::uint8_t* data, std::int64_t bytes) {
  const std::int64_t stream_bytes = bytes / kStreams;
  unsigned sum = 0;
  for (std::int64_t offset = 0; offset < stream_bytes; offset += kLineBytes) {
#pragma GCC unroll 8
    for (int stream = 0; stream < kStreams; ++stream) {
      const std::uint8_t* line = data + stream * stream_bytes + offset;
      if (kAheadBytes > 0 && offset + kAheadBytes < stream_bytes) __builtin_prefetch(line + kAheadBytes, 0, 2);
      sum += *line;
    }
  }
  keep(sum);
}

using ReadLines = void (*)(const std::uint8_t*, std::int64_t);
constexpr ReadLines kWaysToRead[] = {read_lines<1, 0>, read_lines<7, 0>, read_lines<1, 8192>, read_lines<7, 2048>};

std::int64_t cache_bytes() {
#ifdef _SC_LEVEL3_CACHE_SIZE
  return sysconf(_SC_LEVEL3_CACHE_SIZE);
#else
  return 0;
#endif
}

// A buffer that the threads read in pieces. They share those out as the layer does, or else one thread that another
// program displaces would lower the rate, and flatter every ratio to it.
class Sweep {
 public:
  Sweep(int threads, std::int64_t bytes)
      : threads_(threads), pieces_(ceil_div(bytes, kPieceBytes)), buffer_(DType::kU8, {}, {pieces_, kPieceBytes}) {
    cpu::parallel_for(threads_, pieces_, [&](std::int64_t piece) { std::memset(start_of(piece), 1, kPieceBytes); });
  }

  std::size_t bytes() const { return buffer_.bytes(); }
  void read(ReadLines way) const {
    cpu::parallel_for(threads_, pieces_, [&](std::int64_t piece) { way(start_of(piece), kPieceBytes); });
  }

 private:
  static constexpr std::int64_t kPieceBytes = 7 * 4097 * kLineBytes;  // seven streams that fall in different cache sets

  std::uint8_t* start_of(std::int64_t piece) const {
    return static_cast<std::uint8_t*>(buffer_.view().data) + piece * kPieceBytes;
  }

  int threads_;
  std::int64_t pieces_;
  Tensor buffer_;
};

// The ways take turns, so that a busy moment does not choose among them.
ReadLines fastest_way(const Sweep& sweep) {
  constexpr int kRounds = 5;
  ReadLines fastest = nullptr;
  double least_us = std::numeric_limits<double>::infinity();
  for (int round = 0; round < kRounds; ++round) {
    for (const ReadLines way : kWaysToRead) {
      const double time_us = wall_timer([&] { sweep.read(way); })();
      if (time_us < least_us) fastest = way;
      least_us = std::min(least_us, time_us);
    }
  }
  return fastest;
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

constexpr int kAmxSlowness = 16;  // it takes so many cycles, so its run has fewer steps

void amx_steps() {
  namespace amx = cpu::amx;
  amx::Shapes shapes;
  std::fill_n(shapes.rows, 8, 16);
  std::fill_n(shapes.row_bytes, 8, 64);
  amx::configure(shapes);
  for (int i = 0; i < kSteps / kAmxSlowness * kChains / 4; ++i) {
    amx::multiply_add<0, 4, 6>();
    amx::multiply_add<1, 5, 6>();
    amx::multiply_add<2, 4, 7>();
    amx::multiply_add<3, 5, 7>();
  }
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
  if (cpu::instruction_sets().back().kernels != nullptr && dtype == DType::kBF16) {
    usable.push_back({"AMX BF16", 16 * 16 * 32 / kAmxSlowness, amx_steps});
  }
#endif
  return usable;
}

// Each thread times itself: a run is shorter than the wait for a thread that another program has displaced.
double operations_per_us(const Instruction& instruction, int threads) {
  double rate = 0;
#pragma omp parallel num_threads(std::min(threads, omp_get_num_procs())) reduction(+ : rate)
  rate += 2.0 * instruction.multiply_adds * kChains * kSteps / least_time(instruction.steps);
  return rate;
}

Instruction fastest_instruction(DType dtype, int threads) {
  const std::vector<Instruction> usable = usable_instructions(dtype);
  std::vector<double> rates(usable.size());
  std::ranges::transform(usable, rates.begin(), [&](const auto& each) { return operations_per_us(each, threads); });
  return usable[std::ranges::max_element(rates) - rates.begin()];
}

}  // namespace

std::function<void()> cache_flush(int threads, std::size_t most_bytes) {
  const std::int64_t bytes = std::min<std::int64_t>(std::max<std::int64_t>(64 << 20, 2 * cache_bytes()), most_bytes);
  return [sweep = std::make_shared<Sweep>(threads, bytes)] { sweep->read(kWaysToRead[0]); };
}

RateTimers host_rate_timers(DType dtype, int threads, std::size_t most_bytes) {
  const std::int64_t bytes = std::min<std::int64_t>(std::max<std::int64_t>(512 << 20, 8 * cache_bytes()), most_bytes);
  const auto sweep = std::make_shared<Sweep>(threads, bytes);
  const Timer read = wall_timer([sweep, way = fastest_way(*sweep)] { sweep->read(way); });
  const Instruction instruction = fastest_instruction(dtype, threads);
  return {.byte = [read, sweep] { return read() / static_cast<double>(sweep->bytes()); },
          .operation = [instruction, threads] { return 1 / operations_per_us(instruction, threads); },
          .matrix_source = instruction.name};
}

}  // namespace moiety::bench
