#include "parallel/call_memory.hpp"

#include <algorithm>
#include <utility>

#include "core/arena.hpp"
#include "core/fork.hpp"
#include "core/runtime.hpp"
#include "core/text.hpp"

namespace moiety {

std::shared_ptr<BufferPool> BufferPool::of(const Communicator& group) {
  struct Pools {
    BriefMutex mutex;
    std::map<const Communicator*, std::weak_ptr<BufferPool>> by_group;
  };
  auto& [mutex, pools] = process_wide([] { return Pools(); });
  const std::lock_guard lock(mutex);
  std::erase_if(pools, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<BufferPool> pool = pools[&group].lock();
  if (pool == nullptr) pools[&group] = pool = std::make_shared<BufferPool>(group.device());
  return pool;
}

Tensor BufferPool::take(std::size_t bytes, Stream stream) {
  if (runtime_of(device_).is_capturing(stream)) {
    fail(ErrorCode::kInvalidArgument, "workspace: a CUDA graph's capture needs {} bytes more of it", bytes);
  }
  // The smallest that fits. Failing that, a new one takes the place of the largest, so that the pool stops growing.
  Tensor chosen;
  {
    const std::lock_guard lock(mutex_);
    std::vector<Tensor>& idle = idle_[stream.handle];
    if (!idle.empty()) {
      const auto found = std::min(std::ranges::lower_bound(idle, bytes, {}, &Tensor::bytes), idle.end() - 1);
      chosen = std::move(*found);
      idle.erase(found);
    }
  }
  if (chosen.bytes() >= bytes) return chosen;
  chosen = {};
  return {DType::kU8, device_, {static_cast<std::int64_t>(bytes + bytes / 8)}};
}

void BufferPool::give_back(Tensor buffer, Stream stream) {
  const std::lock_guard lock(mutex_);
  std::vector<Tensor>& idle = idle_[stream.handle];
  const auto larger = std::ranges::lower_bound(idle, buffer.bytes(), {}, &Tensor::bytes);
  idle.insert(larger, std::move(buffer));
}

CallMemory::~CallMemory() {
  for (Tensor& buffer : borrowed_) pool_.give_back(std::move(buffer), stream_);
}

void* CallMemory::take(std::size_t bytes) {
  bytes = round_up(bytes, Arena::kAlignment);
  if (bytes > left_.bytes) return borrowed_.emplace_back(pool_.take(bytes, stream_)).view().data;
  left_.bytes -= bytes;
  return std::exchange(left_.data, static_cast<std::byte*>(left_.data) + bytes);
}

Allocate counter_of(std::size_t& total) {
  return [&total](std::size_t bytes) -> void* {
    total += round_up(bytes, Arena::kAlignment);
    return nullptr;
  };
}

}  // namespace moiety
