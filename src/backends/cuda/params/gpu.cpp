#include "backends/cuda/params/gpu.hpp"

#include <algorithm>
#include <charconv>
#include <climits>

#include "backends/cuda/runtime/api.hpp"
#include "backends/cuda/runtime/variable.hpp"
#include "core/text.hpp"

namespace moiety::cuda {
namespace {

constexpr int kLeastSharedKb = kLeastSharedBytes >> 10;

/// The variable MOIETY_CUDA_SHARED_KB lets the portable engine be tested as a smaller GPU would run it.
int usable_shared_bytes(int available, Engine engine) {
  const std::string_view value = variable("MOIETY_CUDA_SHARED_KB");
  if (value.empty() || engine != Engine::kPortable) return available;
  int kilobytes = 0;
  const char* end = std::from_chars(value.begin(), value.end(), kilobytes).ptr;
  if (end != value.end() || kilobytes < kLeastSharedKb || kilobytes > available >> 10) {
    fail(ErrorCode::kInvalidArgument, "MOIETY_CUDA_SHARED_KB: expected {} to {}, got '{}'", kLeastSharedKb,
         available >> 10, value);
  }
  return kilobytes << 10;
}

}  // namespace

Gpu gpu_of(const Problem& problem, Engine engine) {
  const DeviceInfo& info = device_info(problem.device.index);
  return {engine, std::min(info.sms, problem.max_sms > 0 ? problem.max_sms : INT_MAX),
          usable_shared_bytes(static_cast<int>(info.shared_bytes_per_block), engine)};
}

}  // namespace moiety::cuda
