#include "backends/cuda/dispatch/progress.hpp"
#include "backends/cuda/runtime/api.hpp"

namespace moiety::cuda {
namespace {

// The dispatchers receive into one range. Other callers' further ranges stay as the abort left them.
struct Ranges {
  static constexpr int kMax = 8;
  int count = 0;
  std::uint8_t* begin[kMax];
  std::uint8_t* end[kMax];
};

__global__ void start_kernel(TransferProgress* progress, std::uint32_t* counters, const std::uint32_t* halted) {
  constexpr unsigned kPauseNanoseconds = 100'000;
  const bool holds_back = *halted != 0;
  progress->started = atomicAdd(counters, 1) + 1;
  while (holds_back && progress->released == 0) __nanosleep(kPauseNanoseconds);
}

__global__ void end_kernel(TransferProgress* progress, std::uint32_t* counters, const __grid_constant__ Ranges ranges) {
  if (threadIdx.x == 0) progress->finished = atomicAdd(counters + 1, 1) + 1;
  if (__syncthreads_or(threadIdx.x == 0 && progress->aborted != 0) == 0) return;
  for (int i = 0; i < ranges.count; ++i) {
    for (std::uint8_t* at = ranges.begin[i] + threadIdx.x; at < ranges.end[i]; at += blockDim.x) *at = 0xFF;
  }
}

}  // namespace

void mark_start(TransferProgress* progress, std::uint32_t* counters, const std::uint32_t* halted, Stream stream) {
  start_kernel<<<1, 1, 0, native(stream)>>>(progress, counters, halted);
  check(cudaGetLastError(), "launch a kernel");
}

void mark_end(TransferProgress* progress, std::uint32_t* counters, std::span<const Message> received, Stream stream) {
  constexpr int kThreads = 256;
  Ranges ranges;
  for (const Message& message : received) {
    auto* begin = static_cast<std::uint8_t*>(message.data);
    if (ranges.count == 0 || ranges.end[ranges.count - 1] != begin) {
      if (ranges.count == Ranges::kMax) break;
      ranges.begin[ranges.count++] = begin;
    }
    ranges.end[ranges.count - 1] = begin + message.bytes;
  }
  end_kernel<<<1, kThreads, 0, native(stream)>>>(progress, counters, ranges);
  check(cudaGetLastError(), "launch a kernel");
}

}  // namespace moiety::cuda
