// Memory and copies on one device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "core/faults.hpp"
#include "moiety/tensor.hpp"

namespace moiety {

/// Two views of one shape, as `moiety::copy` takes them.
struct Transfer {
  TensorView to;
  TensorView from;
};

/// A few bytes from the host, such as a table's entry.
struct Patch {
  void* to;
  const void* from;
  std::size_t bytes;
};

class Runtime {
 public:
  virtual ~Runtime() = default;

  virtual std::string device_name() const = 0;
  /// Aligned to 256 bytes.
  virtual void* allocate(std::size_t bytes) const = 0;
  /// Waits for the work that may still use the memory.
  virtual void release(void* memory) const noexcept = 0;
  virtual void fill(void* memory, int byte, std::size_t bytes, Stream stream) const = 0;
  /// Each transfer has at least one side on this device.
  virtual void copy(std::span<const Transfer> transfers, Stream stream) const = 0;
  /// Ordered on the stream, without waiting for it. Addresses and sizes are multiples of 4 bytes.
  virtual void patch(std::span<const Patch> patches, Stream stream) const = 0;
  /// The first of these tensors, all on this device, with a value that is not finite as `dtype`. Waits for `stream`.
  virtual std::optional<std::size_t> find_non_finite(std::span<const TensorView> tensors, DType dtype,
                                                     Stream stream) const = 0;
  virtual void synchronize(Stream stream) const = 0;
  /// Waits for every stream of the device. It leaves captures valid.
  virtual void synchronize_all() const = 0;
  /// A number for the CUDA graph that `stream` is being captured in, or 0.
  virtual std::uint64_t capture_id(Stream stream) const = 0;
  bool is_capturing(Stream stream) const { return capture_id(stream) != 0; }
  /// Holds `object` until the graph that `stream` is being captured in, its copies and their launches are gone.
  virtual void keep_for_graph(std::shared_ptr<const void> object, Stream stream) const = 0;
  virtual std::shared_ptr<FaultFlags> make_fault_flags() const = 0;
};

/// Equal only for one and the same stream. The handle cudaStreamPerThread is not: it names another on each thread.
inline const void* identity_of(Stream stream) {
  thread_local const char own_stream = 0;
  return reinterpret_cast<std::uintptr_t>(stream.handle) == 2 ? &own_stream : stream.handle;
}

/// Throws, with the reason, if the device is not there.
const Runtime& runtime_of(Device device);

const Runtime& host_runtime();
/// The build links either the CUDA back end or a stand-in that throws.
const Runtime& cuda_runtime(int index);
/// cudaGraphLaunch.
void launch_cuda_graph(void* executable, Stream stream);
/// The first GPU that the CUDA back end can run on.
std::optional<int> first_usable_gpu();

}  // namespace moiety
