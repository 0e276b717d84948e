#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "moiety/tensor.hpp"

namespace moiety {

/// The workspace of the calls that bring none. They take turns on the host, and this keeps them apart on the device.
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

  // A replay may run beside any call, so each graph has memory of its own, which the calls of one stream share.
  std::weak_ptr<const Tensor> captured_;
  std::pair<std::uint64_t, void*> captured_for_;
};

}  // namespace moiety
