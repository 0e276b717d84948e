// Memory for a call whose size depends on the other ranks.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "moiety/dispatcher.hpp"

namespace moiety {

/// Buffers that pass from one call to the next. All layers of a communicator share them.
class BufferPool {
 public:
  static std::shared_ptr<BufferPool> of(const Communicator& group);
  explicit BufferPool(Device device) : device_(device) {}

  Tensor take(std::size_t bytes, Stream stream);
  /// Work on `stream` may still be using it. That is safe because only a later call on the same stream can take it.
  void give_back(Tensor buffer, Stream stream);

 private:
  Device device_;
  std::mutex mutex_;
  std::map<void*, std::vector<Tensor>> idle_;  // by stream, smallest first
};

/// Hands out an aligned workspace, and then the pool's buffers.
class CallMemory {
 public:
  CallMemory(BufferPool& pool, Stream stream) : pool_(pool), stream_(stream) {}
  CallMemory(const CallMemory&) = delete;
  CallMemory& operator=(const CallMemory&) = delete;
  ~CallMemory();

  void use(Workspace workspace) { left_ = workspace; }
  void* take(std::size_t bytes);
  Allocate allocator() {
    return [this](std::size_t bytes) { return take(bytes); };
  }

 private:
  BufferPool& pool_;
  Stream stream_;
  Workspace left_;
  std::vector<Tensor> borrowed_;
};

/// An allocator that only measures: it returns null, and adds to `total` what a workspace would have given.
Allocate counter_of(std::size_t& total);

template <class T>
T* take(const Allocate& allocate, std::int64_t count) {
  return static_cast<T*>(allocate(static_cast<std::size_t>(count) * sizeof(T)));
}

}  // namespace moiety
