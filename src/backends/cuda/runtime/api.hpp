// The CUDA runtime's calls, with errors as exceptions.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <string>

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

inline cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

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
/// Whether this build has kernels for the GPU.
bool is_supported(const DeviceInfo& info);

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  std::size_t shared_bytes = 0;
};

/// What `launch` (launch.cuh) does once it has checked the arguments' types.
void launch_untyped(const void* kernel, LaunchShape shape, Stream stream, const void* const* arguments);

}  // namespace moiety::cuda
