#include "backends/cuda/runtime/memory.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>

#include "backends/cuda/runtime/api.hpp"
#include "core/text.hpp"

namespace moiety::cuda {
namespace {

struct IdleBuffers {
  std::mutex mutex;
  std::multimap<std::size_t, void*> by_size;
};

IdleBuffers& idle_buffers() {
  static auto* const idle = new IdleBuffers;  // outlives every other static
  return *idle;
}

}  // namespace

void* allocate_on_device(int index, std::size_t bytes) {
  const DeviceGuard guard(index);
  const RelaxedCapture relaxed;
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, std::max<std::size_t>(bytes, 1));
  if (status != cudaSuccess) check(status, text("allocate {} bytes on cuda:{}", bytes, index).c_str());
  return memory;
}

void release_on_device(int index, void* memory) noexcept {
  try {
    const DeviceGuard guard(index);
    const RelaxedCapture relaxed;
    check(cudaFree(memory), "free device memory");
  } catch (const Error&) {
    // The context has failed or the process is ending, and the memory goes with it.
  }
}

PinnedBuffer::PinnedBuffer(std::size_t bytes) : bytes_(std::bit_ceil(std::max<std::size_t>(bytes, 4096))) {
  IdleBuffers& idle = idle_buffers();
  {
    const std::lock_guard lock(idle.mutex);
    if (const auto found = idle.by_size.find(bytes_); found != idle.by_size.end()) {
      data_ = idle.by_size.extract(found).mapped();
      return;
    }
  }
  const RelaxedCapture relaxed;
  check(cudaHostAlloc(&data_, bytes_, cudaHostAllocMapped | cudaHostAllocPortable), "allocate pinned host memory");
}

PinnedBuffer::~PinnedBuffer() {
  IdleBuffers& idle = idle_buffers();
  const std::lock_guard lock(idle.mutex);
  idle.by_size.emplace(bytes_, data_);
}

}  // namespace moiety::cuda
