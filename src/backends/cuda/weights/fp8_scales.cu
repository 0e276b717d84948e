#include "backends/cuda/runtime/launch.cuh"
#include "backends/cuda/weights/fp8_scales.hpp"

namespace moiety::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    copy_scales_kernel(WeightReader source, Fp8ScaleTable table, float* values, std::int64_t count) {
  wait_for_previous_kernel();
  const std::int64_t index = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= count) return;
  const std::int64_t row = index / table.columns;
  values[index] = source.scale(row / table.rows, row % table.rows * table.features_per_row,
                               index % table.columns * kFp8TileK / source.group_size);
}

}  // namespace

Fp8Scales::Fp8Scales(const Projection& projection) : source_(projection) {
  const std::int64_t block_rows = std::min(source_.block_rows, projection.out());
  table_ = {
      .features_per_row = static_cast<int>(block_rows),
      .rows = static_cast<int>(ceil_div(projection.out(), block_rows)),
      .columns = source_.group_size >= projection.in() ? 1 : static_cast<int>(ceil_div(projection.in(), kFp8TileK))};
  values_ = Tensor(DType::kF32, projection.weight.device, {projection.experts(), table_.rows, table_.columns});
  table_.values = static_cast<float*>(values_.view().data);
  // The caller may have written the scales on any stream, so this waits for all. It may call the layer on any stream
  // too, so the copy must be finished before this returns.
  check(cudaDeviceSynchronize(), "wait for the weights");
  refresh({});
  synchronize(projection.weight.device);
}

void Fp8Scales::refresh(Stream stream) const {
  if (table_.values == nullptr) return;
  const std::int64_t count = values_.view().elements();
  launch(copy_scales_kernel, {dim3(ceil_div(count, kThreads)), kThreads}, stream, source_, table_,
         static_cast<float*>(values_.view().data), count);
}

}  // namespace moiety::cuda
