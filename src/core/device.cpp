#include "moiety/device.hpp"

#include <charconv>

#include "core/runtime.hpp"
#include "core/text.hpp"

namespace moiety {

Device Device::parse(std::string_view name) {
  if (name == "cpu") return {};
  if (name == "cuda") return {DeviceKind::kCuda, 0};
  constexpr std::string_view kPrefix = "cuda:";
  if (name.starts_with(kPrefix)) {
    int index = -1;
    const char* end = name.data() + name.size();
    if (std::from_chars(name.data() + kPrefix.size(), end, index).ptr == end && index >= 0) {
      return {DeviceKind::kCuda, index};
    }
  }
  fail(ErrorCode::kInvalidArgument, "device: expected cpu, cuda or cuda:N, got '{}'", name);
}

Device Device::best() {
  const std::optional<int> gpu = first_usable_gpu();
  return gpu ? Device{DeviceKind::kCuda, *gpu} : Device{};
}

std::string Device::name() const { return kind == DeviceKind::kCpu ? "cpu" : text("cuda:{}", index); }

const Runtime& runtime_of(Device device) {
  return device.kind == DeviceKind::kCpu ? host_runtime() : cuda_runtime(device.index);
}

void synchronize(Device device, Stream stream) { runtime_of(device).synchronize(stream); }

}  // namespace moiety
