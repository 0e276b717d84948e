#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "moiety/tensor.hpp"

namespace moiety {

/// The workspace of the calls that bring none. The layer's mutex lets one such call launch at a time. Its kernels may
/// still be running when the next begins, so a call on another stream than the last first waits for the device.
class OwnWorkspace {
 public:
  explicit OwnWorkspace(Device device) : device_(device) {}

  void reserve(std::size_t bytes);
  Workspace for_call(std::size_t bytes, Stream stream);

 private:
  Workspace for_capture(std::size_t bytes, std::uint64_t capture, Stream stream);

  const Device device_;
  Tensor memory_;
  std::optional<const void*> last_stream_;

  // A replay may run at the same time as any other call, so each graph owns a workspace. The calls that it captures on
  // one stream run in order, and share it.
  std::weak_ptr<const Tensor> captured_;
  std::pair<std::uint64_t, void*> captured_for_;
};

}  // namespace moiety
