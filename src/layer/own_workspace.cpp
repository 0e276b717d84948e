#include "layer/own_workspace.hpp"

#include "core/fork.hpp"
#include "core/runtime.hpp"

namespace moiety {

void OwnWorkspace::reserve(std::size_t bytes) {
  if (bytes <= memory_.bytes()) return;
  const std::shared_lock no_forks = hold_back_forks();
  memory_ = {};  // first, so that the old and the new never add up
  memory_ = Tensor(DType::kU8, device_, {static_cast<std::int64_t>(bytes)});
}

Workspace OwnWorkspace::for_call(std::size_t bytes, Stream stream) {
  const Runtime& runtime = runtime_of(device_);
  if (const std::uint64_t capture = runtime.capture_id(stream)) return for_capture(bytes, capture, stream);
  reserve(bytes);
  if (last_stream_ && *last_stream_ != identity_of(stream)) runtime.synchronize_all();
  last_stream_ = identity_of(stream);
  return {memory_.view().data, memory_.bytes()};
}

Workspace OwnWorkspace::for_capture(std::size_t bytes, std::uint64_t capture, Stream stream) {
  std::shared_ptr<const Tensor> memory = captured_.lock();
  if (memory == nullptr || memory->bytes() < bytes || captured_for_ != std::pair(capture, stream.handle)) {
    captured_ = memory =
        std::make_shared<const Tensor>(Tensor(DType::kU8, device_, {static_cast<std::int64_t>(bytes)}));
    captured_for_ = {capture, stream.handle};
    runtime_of(device_).keep_for_graph(memory, stream);
  }
  return {memory->view().data, memory->bytes()};
}

}  // namespace moiety
