#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace moiety {

enum class DeviceKind { kCpu, kCuda };

struct Device {
  DeviceKind kind = DeviceKind::kCpu;
  int index = 0;

  /// "cpu", "cuda" or "cuda:N".
  static Device parse(std::string_view name);
  /// The first GPU that a back end of this build can run on, or else the CPU.
  static Device best();
  std::string name() const;
  bool operator==(const Device&) const = default;
};

/// A cudaStream_t. The CPU ignores it: there, a call has finished when it returns.
struct Stream {
  void* handle = nullptr;
};

/// Scratch memory for one call at a time, on the layer's device, aligned to 16 bytes. It needs no initial contents.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

void synchronize(Device device, Stream stream = {});

}  // namespace moiety
