#include "backends/cuda/runtime/api.hpp"

#include <vector>

#include "core/fork.hpp"
#include "core/text.hpp"

namespace moiety::cuda {
namespace {

struct Census {
  std::vector<DeviceInfo> devices;
  std::string why_none = "no NVIDIA GPU was found";
};

std::string explain_no_devices(cudaError_t status) {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) == cudaSuccess && driver == 0) return "no NVIDIA driver is installed";
  if (status != cudaErrorInsufficientDriver) return cudaGetErrorString(status);
  return text("the NVIDIA driver supports CUDA {}.{}, and this build needs CUDA {}", driver / 1000, driver % 1000 / 10,
              CUDART_VERSION / 1000);
}

Census take_census() {
  Census census;
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    census.why_none = explain_no_devices(status);
    cudaGetLastError();
    return census;
  }
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "read the GPU's properties");
    census.devices.push_back({properties.name, properties.major, properties.minor, properties.multiProcessorCount,
                              properties.sharedMemPerBlockOptin});
  }
  return census;
}

const Census& census() {
  return process_wide([] { return take_census(); });
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that a later call is not blamed for it
  if (status == cudaErrorNoKernelImageForDevice) {
    fail(
        ErrorCode::kUnsupported,
        "cannot {}: this build has no code for the GPU; name its exact compute capability in MOIETY_CUDA_ARCHITECTURES",
        what);
  }
  fail(status == cudaErrorMemoryAllocation ? ErrorCode::kOutOfMemory : ErrorCode::kDevice, "cannot {}: {} ({})", what,
       cudaGetErrorString(status), cudaGetErrorName(status));
}

DeviceGuard::DeviceGuard(int index) {
  check(cudaGetDevice(&previous_), "find the current GPU");
  changed_ = previous_ != index;
  if (changed_) check(cudaSetDevice(index), "select the GPU");
}

DeviceGuard::~DeviceGuard() {
  if (changed_) cudaSetDevice(previous_);
}

int device_count() { return static_cast<int>(census().devices.size()); }

const DeviceInfo& device_info(int index) {
  const int count = device_count();
  if (count == 0) fail(ErrorCode::kUnsupported, "cuda:{} is not available: {}", index, census().why_none);
  if (index < 0 || index >= count) {
    fail(ErrorCode::kInvalidArgument, "there is no cuda:{}: the last visible GPU is cuda:{}", index, count - 1);
  }
  return census().devices[index];
}

std::optional<std::string> why_unusable(const DeviceInfo& info) {
  if (is_built_for(info.major, info.minor)) return std::nullopt;
  const std::string has = text("{} has compute capability {}.{}", info.name, info.major, info.minor);
  if (info.major < 8) return has + ", and moiety needs 8.0 or later";
  return text("{}, which this build lacks: build moiety with -DMOIETY_CUDA_ARCHITECTURES={}{}", has, info.major,
              is_tegra(info.major * 10 + info.minor) ? info.minor : 0);
}

bool kernels_overlap() {
  int device = 0;
  check(cudaGetDevice(&device), "find the current GPU");
  return device_info(device).major >= 9;
}

void launch_untyped(const void* kernel, LaunchShape shape, Stream stream, const void* const* arguments) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = shape.grid;
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = native(stream);
  config.attrs = &overlap;
  config.numAttrs = kernels_overlap() ? 1 : 0;
  check(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(arguments)), "launch a kernel");
}

}  // namespace moiety::cuda
