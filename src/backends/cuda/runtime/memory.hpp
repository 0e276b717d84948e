// Device memory, and host memory that kernels can address. Allocating either leaves a running capture valid.
#pragma once

#include <cstddef>

namespace moiety::cuda {

void* allocate_on_device(int index, std::size_t bytes);
void release_on_device(int index, void* memory) noexcept;

/// A loan of pinned memory, at one address for the host and every GPU. Pinning is slow, so the memory is kept for
/// the next loan: the process holds one buffer for each size and each thread that borrows at once.
class PinnedBuffer {
 public:
  explicit PinnedBuffer(std::size_t bytes);
  PinnedBuffer(const PinnedBuffer&) = delete;
  PinnedBuffer& operator=(const PinnedBuffer&) = delete;
  ~PinnedBuffer();

  void* data() const { return data_; }

 private:
  std::size_t bytes_;
  void* data_ = nullptr;
};

}  // namespace moiety::cuda
