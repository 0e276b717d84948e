// Writes packed tiles (see params/packed_tiles.hpp) from canonical weights.

#include "backends/cuda/runtime/launch.cuh"
#include "backends/cuda/weights/tile_place.cuh"

namespace moiety::cuda {
namespace {

constexpr int kScanThreads = 256;

/// Group scales are stored in 16 bits, which a checkpoint's need not fit. So each matrix's are divided by a power of
/// two, by which the mainloop multiplies its accumulators afterwards. Block (e, i) finds it for matrix i of expert e.
__global__ void __launch_bounds__(kScanThreads) find_exponents_kernel(const __grid_constant__ Packing packing) {
  __shared__ float warp_maxima[kScanThreads / kWarpSize];
  wait_for_previous_kernel();
  const WeightReader& matrix = packing.matrices[blockIdx.y];
  const int expert = blockIdx.x;
  const int index = expert * 2 + blockIdx.y;
  auto* matrix_scales = const_cast<float*>(packing.packed.matrix_scales);
  const Codes codes = packing.packed.codes;
  if (codes == Codes::kNvFp4) {
    const float global = matrix.global_scale ? matrix.global_scale.at<float>(expert) : 1;
    matrix_scales[index] = ldexpf(global, nvfp4_deficit(packing.dtype));
    return;
  }

  const std::int64_t groups = ceil_div(packing.k, matrix.group_size);
  float largest = 0;
  for (std::int64_t i = threadIdx.x; i < ceil_div(packing.features, matrix.block_rows) * groups; i += kScanThreads) {
    largest = fmaxf(largest, fabsf(matrix.scale(expert, i / groups * matrix.block_rows, i % groups)));
  }
  warp_maxima[warp_index()] = warp_max(largest);
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (const float other : warp_maxima) largest = fmaxf(largest, other);
  int exponent = 0;
  frexpf(largest, &exponent);
  // f16 has little range below 1, so its scales go as high as keeps them and the weights finite.
  if (packing.dtype == DType::kF16) exponent -= codes == Codes::kFp4 ? 1 : is_int4(codes) ? 4 : 6;
  // In bf16, scales that make up for subnormal integers must stay finite.
  if (packing.dtype == DType::kBF16 && is_integer(codes)) exponent += 6;
  exponent = min(exponent, 127);
  packing.exponents[index] = exponent;
  matrix_scales[index] = ldexpf(1, exponent - excess_bits(codes, blockIdx.y));
}

class PackedTileWriter : public TilePlace {
 public:
  using TilePlace::TilePlace;

  __device__ void write_codes() const {
    for (int word = 0; word < bits(); ++word) {
      std::uint32_t value = 0;
      for_each_code(word, [&](int field, int half, int row, int column) {
        const std::uint32_t code = packing_.matrices[half].code(expert_, row, column);
        if (fp4_for_bf16()) {
          value |= place_fp4_pair(((code & 8) << 12 | (code & 7) << 6) << field / 4 * 16, field % 4);
        } else {
          value |= code << field * bits();
        }
      });
      word_at(word) = value;
    }
  }

  /// The four threads of a row pair each take one of its rows, in one half of the k-tile.
  __device__ void write_scales() const {
    const int row_pair = threadIdx.x / 4;
    const int half = threadIdx.x % 2;
    const int group = threadIdx.x / 2 % 2;
    const WeightReader& matrix = packing_.matrices[half];
    const int row = min(feature(half), packing_.features - 1);
    const auto group_at = [&](int column) { return min(first_column_ + column, packing_.k - 1) / matrix.group_size; };
    if (packed_.codes == Codes::kNvFp4) {
      for (int i = 0; i < 2; ++i) {
        tile_[packed_.scales_offset(0) + row_pair * 8 + group * 4 + half * 2 + i] =
            matrix.scales.at<std::uint8_t>(expert_, row / matrix.block_rows, group_at(group * 32 + i * 16));
      }
      return;
    }
    if (group >= packed_.groups) return;
    const int exponent = exponent_deficit(packed_.codes, packing_.dtype) - packing_.exponents[expert_ * 2 + half];
    store_float(tile_ + packed_.scales_offset(group), packing_.dtype, row_pair * 2 + half,
                ldexpf(matrix.scale(expert_, row, group_at(group * 32)), exponent));
    if (packed_.has_zeros) {
      tile_[packed_.zeros_offset(group) + row_pair * 2 + half] = matrix.zero(expert_, row, group_at(group * 32));
    }
  }
};

__global__ void __launch_bounds__(kPackedTileThreads) pack_kernel(const __grid_constant__ Packing packing) {
  wait_for_previous_kernel();
  const PackedTileWriter writer(packing, blockIdx.x);
  writer.write_codes();
  writer.write_scales();
}

}  // namespace

void launch_pack(const Packing& packing, Stream stream) {
  launch(find_exponents_kernel, {dim3(packing.experts, 2), kScanThreads}, stream, packing);
  launch(pack_kernel, {dim3(packing.experts * packing.packed.m_tiles * packing.packed.k_tiles), kPackedTileThreads},
         stream, packing);
}

}  // namespace moiety::cuda
