// The CUDA runtime's calls, with errors as exceptions.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <optional>
#include <string>

#include "backends/cuda/runtime/architectures.hpp"
#include "moiety/device.hpp"

namespace moiety::cuda {

/// Throws moiety::Error unless `status` is success. `what` completes "cannot ...".
void check(cudaError_t status, const char* what);

/// Makes a GPU the thread's current one for a scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  int previous_ = 0;
  bool changed_ = false;
};

/// Within its scope this thread may allocate and wait, although some thread is capturing a graph. Without it, such a
/// call would break that capture, as when Python collects a layer.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

inline cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

/// What a block can have on every GPU from sm_80 on.
inline constexpr int kLeastSharedBytes = 99 << 10;

struct DeviceInfo {
  std::string name;
  int major = 0;
  int minor = 0;
  int sms = 0;
  std::size_t shared_bytes_per_block = 0;  // the most that a kernel can opt in to
};

/// Throws, with the reason, when there is no driver or no such GPU. It creates no context.
const DeviceInfo& device_info(int index);
/// 0 when there is no driver.
int device_count();

constexpr bool is_tegra(int architecture) { return architecture == 87 || architecture == 88 || architecture == 101; }

/// Whether this build has kernels for a compute capability. Code for X.0 runs on every X.Y. Tegra's own code runs only
/// there, and whether it runs the others' depends on its driver, which then has the last word.
constexpr bool is_built_for(int major, int minor) {
  for (const int built : kArchitectures) {
    if (built / 10 == major && (is_tegra(built) ? built % 10 == minor : built % 10 <= minor)) return true;
  }
  return false;
}
/// The reason why this build cannot use the GPU, if there is one.
std::optional<std::string> why_unusable(const DeviceInfo& info);

/// Whether a kernel may start while the one before it runs, on the current GPU.
bool kernels_overlap();

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  std::size_t shared_bytes = 0;
};

/// What `launch` (launch.cuh) does once it has checked the arguments' types.
void launch_untyped(const void* kernel, LaunchShape shape, Stream stream, const void* const* arguments);

}  // namespace moiety::cuda
