#include "core/runtime.hpp"

#include <algorithm>
#include <vector>

#include "backends/cuda/runtime/api.hpp"
#include "backends/cuda/runtime/graphs.hpp"
#include "backends/cuda/runtime/host_copy.hpp"
#include "backends/cuda/runtime/kernels.hpp"
#include "backends/cuda/runtime/memory.hpp"
#include "backends/cuda/runtime/pieces.hpp"
#include "core/text.hpp"

namespace moiety {
namespace cuda {
namespace {

class CudaRuntime final : public Runtime {
 public:
  explicit CudaRuntime(int index) : device_{DeviceKind::kCuda, index} {}

  std::string device_name() const override { return device_info(device_.index).name; }
  void* allocate(std::size_t bytes) const override { return allocate_on_device(device_.index, bytes); }
  void release(void* memory) const noexcept override { release_on_device(device_.index, memory); }

  void fill(void* memory, int byte, std::size_t bytes, Stream stream) const override {
    if (bytes == 0) return;
    const DeviceGuard guard(device_.index);
    check(cudaMemsetAsync(memory, byte, bytes, native(stream)), "fill device memory");
  }

  void copy(std::span<const Transfer> transfers, Stream stream) const override {
    const DeviceGuard guard(device_.index);
    // A forward comes this way, and must not allocate.
    const auto is_within = [](const Transfer& transfer) { return transfer.to.device == transfer.from.device; };
    if (std::ranges::all_of(transfers, is_within)) return launch_copy(transfers, stream);

    std::vector<Transfer> within;
    std::vector<Transfer> with_host;
    std::vector<Transfer> with_peer;
    for (const Transfer& transfer : transfers) {
      if (transfer.to.elements() == 0) continue;
      const Device other = transfer.to.device == device_ ? transfer.from.device : transfer.to.device;
      (other == device_ ? within : other.kind == DeviceKind::kCpu ? with_host : with_peer).push_back(transfer);
    }
    if (!with_host.empty() || !with_peer.empty()) refuse_capture(stream, "a copy between devices");
    const RelaxedCapture relaxed;
    launch_copy(within, stream);
    if (!with_host.empty()) copy_with_host(with_host, stream);
    for (const Transfer& transfer : with_peer) copy_with_peer(transfer, stream);
  }

  void patch(std::span<const Patch> patches, Stream stream) const override {
    const DeviceGuard guard(device_.index);
    launch_patch(patches, stream);
  }

  std::optional<std::size_t> find_non_finite(std::span<const TensorView> tensors, DType dtype,
                                             Stream stream) const override {
    const DeviceGuard guard(device_.index);
    refuse_capture(stream, "the check that values are finite");
    const PinnedBuffer buffer(tensors.size());
    const std::span found(static_cast<std::uint8_t*>(buffer.data()), tensors.size());
    std::ranges::fill(found, 0);
    launch_find_non_finite(tensors, dtype, found.data(), stream);
    synchronize(stream);
    const auto first = std::ranges::find(found, 1);
    if (first == found.end()) return std::nullopt;
    return first - found.begin();
  }

  void synchronize(Stream stream) const override {
    const DeviceGuard guard(device_.index);
    const RelaxedCapture relaxed;
    check(cudaStreamSynchronize(native(stream)), "finish the GPU's work");
  }

  // cudaDeviceSynchronize would break the capture of any other thread. cudaFree waits for every stream too, and does
  // not. CUDA documents that wait only as possible, so ChangesTest holds the driver to it.
  void synchronize_all() const override {
    try {
      release(allocate(1));
    } catch (const Error& error) {
      // A full GPU must not keep the caller from freeing memory.
      if (error.code() != ErrorCode::kOutOfMemory) throw;
      const DeviceGuard guard(device_.index);
      check(cudaDeviceSynchronize(), "finish the GPU's work");
    }
  }

  std::uint64_t capture_id(Stream stream) const override {
    const DeviceGuard guard(device_.index);
    return capture_of(stream).id;
  }

  void keep_for_graph(std::shared_ptr<const void> object, Stream stream) const override {
    const DeviceGuard guard(device_.index);
    cuda::keep_for_graph(std::move(object), capture_of(stream).graph);
  }

  std::shared_ptr<FaultFlags> make_fault_flags() const override {
    const DeviceGuard guard(device_.index);
    const auto buffer = std::make_shared<PinnedBuffer>(sizeof(FaultFlags));
    return {buffer, new (buffer->data()) FaultFlags};
  }

 private:
  // Refusing before the wait leaves the capture valid.
  void refuse_capture(Stream stream, std::string_view what) const {
    if (!is_capturing(stream)) return;
    fail(ErrorCode::kInvalidArgument, "stream: it is being captured in a CUDA graph, and {} must wait for it", what);
  }

  // Through the host, which needs no peer access. The other GPU works on its default stream.
  void copy_with_peer(const Transfer& transfer, Stream stream) const {
    const auto copy_on = [&](Device device, const Transfer& step) {
      runtime_of(device).copy({&step, 1}, device == device_ ? stream : Stream{});
    };
    synchronize(stream);
    for_each_chunk(transfer, kBounceBufferBytes / size_of(transfer.to.dtype), [&](const Transfer& chunk) {
      const Tensor on_host(chunk.to.dtype, {}, std::span(chunk.to.shape).first(chunk.to.ndim));
      copy_on(chunk.from.device, {on_host, chunk.from});
      copy_on(chunk.to.device, {chunk.to, on_host});
    });
  }

  Device device_;
};

}  // namespace
}  // namespace cuda

const Runtime& cuda_runtime(int index) {
  if (const auto reason = cuda::why_unusable(cuda::device_info(index))) {
    fail(ErrorCode::kUnsupported, "cuda:{} cannot be used: {}", index, *reason);
  }
  // Never destroyed: a static tensor may release its memory at any point of the process's end.
  static const auto* const runtimes = [] {
    auto* all = new std::vector<cuda::CudaRuntime>;
    for (int each = 0; each < cuda::device_count(); ++each) all->emplace_back(each);
    return all;
  }();
  return (*runtimes)[index];
}

void launch_cuda_graph(void* executable, Stream stream) {
  cuda::check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(executable), cuda::native(stream)), "launch a graph");
}

std::optional<int> first_usable_gpu() {
  for (int index = 0; index < cuda::device_count(); ++index) {
    if (!cuda::why_unusable(cuda::device_info(index))) return index;
  }
  return std::nullopt;
}

}  // namespace moiety
