#include "parallel/call_memory.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "core/arena.hpp"
#include "core/runtime.hpp"
#include "core/text.hpp"

namespace moiety {

std::shared_ptr<BufferPool> BufferPool::of(const Communicator& group) {
  static std::mutex mutex;
  static std::map<const Communicator*, std::weak_ptr<BufferPool>> pools;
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
  Tensor outgrown;
  {
    const std::lock_guard lock(mutex_);
    const auto fits = [&](const Idle& idle) { return idle.stream == stream.handle && idle.buffer.bytes() >= bytes; };
    auto chosen = std::ranges::find_if(idle_, fits);
    const bool found = chosen != idle_.end();
    // A new buffer takes the place of the largest, so that the pool stops growing.
    if (!found && !idle_.empty()) --chosen;
    if (chosen != idle_.end()) {
      outgrown = std::move(chosen->buffer);
      idle_.erase(chosen);
    }
    if (found) return outgrown;
  }
  outgrown = {};
  return {DType::kU8, device_, {static_cast<std::int64_t>(bytes + bytes / 8)}};
}

void BufferPool::give_back(Tensor buffer, Stream stream) {
  const std::lock_guard lock(mutex_);
  const auto larger =
      std::ranges::find_if(idle_, [&](const Idle& idle) { return idle.buffer.bytes() > buffer.bytes(); });
  idle_.insert(larger, {std::move(buffer), stream.handle});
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
