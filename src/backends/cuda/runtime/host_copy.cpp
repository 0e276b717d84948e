// The host only moves bytes, in its own order, to or from pinned memory. The GPU transposes and converts.
#include "backends/cuda/runtime/host_copy.hpp"

#include <optional>
#include <vector>

#include "backends/cuda/runtime/api.hpp"
#include "backends/cuda/runtime/kernels.hpp"
#include "backends/cuda/runtime/memory.hpp"
#include "backends/cuda/runtime/pieces.hpp"
#include "core/numeric.hpp"

namespace moiety::cuda {
namespace {

// Smaller transfers go faster many to a launch than each by the copy engine.
constexpr std::int64_t kCopyEngineBytes = 1 << 20;

bool is_upload(const Transfer& transfer) { return transfer.from.device.kind == DeviceKind::kCpu; }

class BounceBuffer {
 public:
  explicit BounceBuffer(Stream stream) : stream_(stream) {}

  void add(const Transfer& chunk) {
    const TensorView& host = is_upload(chunk) ? chunk.from : chunk.to;
    const std::int64_t bytes = round_up(host.elements() * size_of(host.dtype), 256);
    if (used_ + bytes > kBounceBufferBytes) finish();
    if (!buffer_) buffer_.emplace(kBounceBufferBytes);
    const TensorView on_host = TensorView::contiguous(static_cast<std::byte*>(buffer_->data()) + used_, host.dtype, {},
                                                      std::span(host.shape).first(host.ndim));
    used_ += bytes;
    (is_upload(chunk) ? before_ : on_device_).push_back({on_host, chunk.from});
    (is_upload(chunk) ? on_device_ : after_).push_back({chunk.to, on_host});
  }

  void finish() {
    host_runtime().copy(before_, {});
    launch_copy(on_device_, stream_);
    check(cudaStreamSynchronize(native(stream_)), "copy between the host and the GPU");
    host_runtime().copy(after_, {});
    before_.clear();
    on_device_.clear();
    after_.clear();
    used_ = 0;
  }

 private:
  Stream stream_;
  std::optional<PinnedBuffer> buffer_;
  std::int64_t used_ = 0;
  std::vector<Transfer> before_;
  std::vector<Transfer> on_device_;
  std::vector<Transfer> after_;
};

}  // namespace

void copy_with_host(std::span<const Transfer> transfers, Stream stream) {
  BounceBuffer bounce(stream);
  for (const Transfer& given : transfers) {
    const auto host = is_upload(given) ? &Transfer::from : &Transfer::to;
    const Transfer transfer = simplified(given, host);
    const std::int64_t element_bytes = size_of((transfer.*host).dtype);
    const std::int64_t bytes = transfer.to.elements() * element_bytes;
    const bool plain =
        transfer.to.dtype == transfer.from.dtype && transfer.to.is_contiguous() && transfer.from.is_contiguous();
    if (plain && (transfers.size() == 1 || bytes >= kCopyEngineBytes)) {
      check(cudaMemcpyAsync(transfer.to.data, transfer.from.data, bytes, cudaMemcpyDefault, native(stream)),
            "copy between the host and the GPU");
    } else {
      for_each_chunk(transfer, kBounceBufferBytes / element_bytes, [&](const Transfer& chunk) { bounce.add(chunk); });
    }
  }
  bounce.finish();
}

}  // namespace moiety::cuda
