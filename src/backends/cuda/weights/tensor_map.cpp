#include "backends/cuda/weights/tensor_map.hpp"

#include "backends/cuda/params/experts_params.hpp"
#include "backends/cuda/runtime/api.hpp"
#include "core/text.hpp"

namespace moiety::cuda {
namespace {

// Looked up at run time, so that the library loads where there is no driver.
decltype(&cuTensorMapEncodeTiled) map_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
        "find the driver's tensor maps");
  if (function == nullptr) fail(ErrorCode::kDevice, "the CUDA driver has no tensor maps: it needs CUDA 12 or later");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

template <std::size_t kAxes>
CUtensorMap encode(const TensorView& tensor, const std::array<cuuint64_t, kAxes>& sizes,
                   const std::array<cuuint64_t, kAxes - 1>& strides, const std::array<cuuint32_t, kAxes>& box) {
  static const auto encoder = map_encoder();
  const std::array<cuuint32_t, 5> every_element{1, 1, 1, 1, 1};
  // Rows that straddle lines would fetch their neighbours too.
  const auto promotion = strides[0] % 128 == 0 ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_NONE;
  CUtensorMap result;
  const CUresult status =
      encoder(&result, size_of(tensor.dtype) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
              kAxes, tensor.data, sizes.data(), strides.data(), box.data(), every_element.data(),
              CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(ErrorCode::kDevice, "the CUDA driver refused a tensor map of {} with error {}", shape_text(tensor),
         static_cast<int>(status));
  }
  return result;
}

cuuint64_t axis_size(const TensorView& tensor, int axis) { return tensor.shape[axis]; }

/// An axis of one element may have any stride, which TMA would refuse.
cuuint64_t axis_stride(const TensorView& tensor, int axis) {
  return tensor.shape[axis] > 1 ? tensor.strides[axis] * size_of(tensor.dtype) : 16;
}

}  // namespace

CUtensorMap tensor_map(const PlainWeights& weights, int rows) {
  const TensorView& first = weights.matrices()[0];
  const TensorView& second = weights.matrices()[1];
  const auto size = [&](int axis) { return axis_size(first, axis); };
  const auto stride = [&](int axis) { return axis_stride(first, axis); };
  // The axes: K, row, matrix, run of eight rows, expert. A single matrix needs only three of them.
  std::array<cuuint64_t, 5> sizes{size(2), size(1), 1, 1, size(0)};
  std::array<cuuint64_t, 4> strides{stride(1), stride(0), stride(0), stride(0)};
  const bool fp8 = size_of(first.dtype) == 1;
  const cuuint32_t k = fp8 ? kFp8TileK : kTileK;
  std::array<cuuint32_t, 5> box{k, static_cast<cuuint32_t>(rows), 1, 1, 1};
  if (second.defined()) {
    sizes = {size(2), 8, 2, ceil_div(size(1), 8), size(0)};
    strides = {stride(1),
               static_cast<cuuint64_t>(static_cast<const char*>(second.data) - static_cast<const char*>(first.data)),
               8 * stride(1), stride(0)};
    box = {k, 8, 2, static_cast<cuuint32_t>(rows / 16), 1};
  }
  return encode(first, sizes, strides, box);
}

CUtensorMap matrix_map(const TensorView& matrix, int rows, int k_tiles) {
  const auto height = static_cast<cuuint64_t>(matrix.shape[0]);
  const auto width = static_cast<cuuint64_t>(matrix.shape[1]);
  const cuuint64_t pitch = height > 1 ? matrix.strides[0] * size_of(matrix.dtype) : kSmemRowBytes;
  const cuuint64_t run = k_tiles > 1 ? kTileK : width;
  return encode<3>(matrix, {run, height, width / run}, {pitch, kSmemRowBytes},
                   {kTileK, static_cast<cuuint32_t>(rows), static_cast<cuuint32_t>(k_tiles)});
}

CUtensorMap transposed_map(const TensorView& weights) {
  return encode<3>(weights, {axis_size(weights, 2), axis_size(weights, 1), axis_size(weights, 0)},
                   {axis_stride(weights, 1), axis_stride(weights, 0)}, {64, kTileK, 1});
}

}  // namespace moiety::cuda
