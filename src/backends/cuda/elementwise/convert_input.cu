#include "backends/cuda/elementwise/convert_input.hpp"
#include "backends/cuda/runtime/launch.cuh"
#include "core/strided.hpp"
#include "core/weight_reader.hpp"

namespace moiety::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kColumns = 8;  // that a thread takes at a time
static_assert(kInputScaleGroup % kColumns == 0);

struct ConversionParams {
  Strided input;
  WeightReader::Array scales;  // [slabs, slab_rows, groups]; none for floats
  int slab_rows;
  int hidden;
  LiveRows live;
  Strided output;
};

__device__ void read(const ConversionParams& params, int token, int column, float (&values)[kColumns]) {
  const Strided& input = params.input;
  if (!params.scales) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) values[i] = input.value(token, min(column + i, params.hidden - 1));
    return;
  }
  const auto* from = static_cast<const std::uint8_t*>(input.data) + input.offset(token, column);
  alignas(kColumns) std::uint8_t codes[kColumns];
  if (input.column_stride == 1 && column + kColumns <= params.hidden &&
      reinterpret_cast<std::uintptr_t>(from) % kColumns == 0) {
    *reinterpret_cast<uint2*>(codes) = *reinterpret_cast<const uint2*>(from);
  } else {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) codes[i] = column + i < params.hidden ? from[i * input.column_stride] : 0;
  }
  const std::int64_t at =
      params.scales.offset(token / params.slab_rows, token % params.slab_rows, column / kInputScaleGroup);
  const float scale = load_scale(params.scales.data, params.scales.dtype, at);
#pragma unroll
  for (int i = 0; i < kColumns; ++i) values[i] = from_e4m3(codes[i]) * scale;
}

template <DType Type>
__global__ void __launch_bounds__(kThreads) convert_kernel(const __grid_constant__ ConversionParams params) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kColumns;
  if (column >= params.hidden) return;
  params.live.for_each(params.input.rows, blockIdx.x, gridDim.x, [&](int token) {
    float values[kColumns];
    read(params, token, column, values);
    uint4 packed;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) store_float(&packed, Type, i, values[i]);
    static_cast<uint4*>(params.output.data)[params.output.offset(token, column) / kColumns] = packed;
  });
}

}  // namespace

void launch_convert_input(const Batch& batch, const LiveRows& live, const TensorView& output, Stream stream) {
  TensorView scales = batch.input_scales.ndim == 2 ? batch.input_scales.repeat(0) : batch.input_scales;
  if (scales.shape[2] == 1) scales.strides[2] = 0;
  const auto hidden = static_cast<int>(output.shape[1]);
  const dim3 grid(live.at_once(static_cast<int>(output.shape[0]), ceil_div(hidden, kColumns)),
                  ceil_div(hidden, kThreads * kColumns));
  launch(output.dtype == DType::kBF16 ? convert_kernel<DType::kBF16> : convert_kernel<DType::kF16>, {grid, kThreads},
         stream,
         {Strided(batch.input), WeightReader::Array(scales), static_cast<int>(scales.shape[1]), hidden, live,
          Strided(output)});
}

}  // namespace moiety::cuda
