#include "backends/cuda/hopper/weights.hpp"

#include "backends/cuda/job.hpp"
#include "backends/cuda/runtime/api.hpp"
#include "core/runtime.hpp"
#include "core/text.hpp"

namespace moiety::cuda {
namespace {

constexpr std::int64_t kElementBytes = 2;

std::int64_t address_of(const TensorView& view) { return reinterpret_cast<std::intptr_t>(view.data); }

bool is_tma_stride(std::int64_t bytes) { return bytes > 0 && bytes % 16 == 0 && bytes < std::int64_t{1} << 40; }

bool is_readable(const TensorView& matrix) {
  const auto axis_fits = [&](int axis) {
    return matrix.shape[axis] == 1 || is_tma_stride(matrix.strides[axis] * kElementBytes);
  };
  return address_of(matrix) % 16 == 0 && matrix.strides[2] == 1 && axis_fits(0) && axis_fits(1);
}

bool are_readable_as_pair(const TensorView& first, const TensorView& second) {
  return is_readable(first) && first.shape[1] % 8 == 0 && is_tma_stride(address_of(second) - address_of(first)) &&
         (first.shape[0] == 1 || first.strides[0] == second.strides[0]) && first.strides[1] == second.strides[1] &&
         second.strides[2] == 1;
}

// Looked up at run time, so that the library loads where there is no driver.
decltype(&cuTensorMapEncodeTiled) map_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
        "find the driver's tensor maps");
  if (function == nullptr) fail(ErrorCode::kDevice, "the CUDA driver has no tensor maps: it needs CUDA 12 or later");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

TmaWeights::TmaWeights(const TensorView& gate, const TensorView& other) {
  const bool paired = gate.defined();
  gate_is_second_ = paired && are_readable_as_pair(other, gate);
  given_ = paired && !gate_is_second_ ? std::array{gate, other} : std::array{other, gate};
  read_ = given_;
  if (paired ? are_readable_as_pair(given_[0], given_[1]) : is_readable(other)) return;

  const auto [experts, rows, depth, unused] = other.shape;
  copy_ = Tensor(other.dtype, other.device, {paired ? 2 : 1, experts, round_up(rows, 8), round_up(depth, 8)});
  runtime_of(other.device).fill(copy_.view().data, 0, copy_.bytes(), {});
  for (int i = 0; i < (paired ? 2 : 1); ++i) read_[i] = copy_.view().select(0, i).slice(1, 0, rows).slice(2, 0, depth);
  // The caller may have written the weights on any stream, and may run on any.
  check(cudaDeviceSynchronize(), "wait for the weights");
  refresh_copy({});
  synchronize(other.device);
}

void TmaWeights::refresh_copy(Stream stream) const {
  if (copied_bytes() == 0) return;
  for (int i = 0; i < 2 && given_[i].defined(); ++i) copy(read_[i], given_[i], stream);
}

CUtensorMap TmaWeights::map(int rows) const {
  const TensorView& first = read_[0];
  const auto size = [&](int axis) { return static_cast<cuuint64_t>(first.shape[axis]); };
  const auto stride = [&](int axis) {
    return static_cast<cuuint64_t>(first.shape[axis] > 1 || is_tma_stride(first.strides[axis] * kElementBytes)
                                       ? first.strides[axis] * kElementBytes
                                       : 16);
  };
  // The axes: K, row, matrix, group of eight rows, expert. A lone matrix needs only three of them.
  std::array<cuuint64_t, 5> sizes{size(2), size(1), 1, 1, size(0)};
  std::array<cuuint64_t, 4> strides{stride(1), stride(0), stride(0), stride(0)};
  std::array<cuuint32_t, 5> box{kSliceDepth, static_cast<cuuint32_t>(rows), 1, 1, 1};
  if (read_[1].defined()) {
    sizes = {size(2), 8, 2, ceil_div(size(1), 8), size(0)};
    strides = {stride(1), static_cast<cuuint64_t>(address_of(read_[1]) - address_of(first)), 8 * stride(1), stride(0)};
    box = {kSliceDepth, 8, 2, static_cast<cuuint32_t>(rows / 16), 1};
  }
  const std::array<cuuint32_t, 5> every_element{1, 1, 1, 1, 1};
  CUtensorMap result;
  const CUresult status =
      map_encoder()(&result, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), first.data, sizes.data(), strides.data(),
                    box.data(), every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(ErrorCode::kDevice, "the CUDA driver refused a tensor map of weights {} with error {}", shape_text(first),
         static_cast<int>(status));
  }
  return result;
}

}  // namespace moiety::cuda
