// Reads canonical weights back from packed tiles: the inverse of pack.cu.

#include "backends/cuda/runtime/launch.cuh"
#include "backends/cuda/weights/tile_place.cuh"

namespace moiety::cuda {
namespace {

__device__ std::uint8_t* byte_at(const WeightReader::Array& array, int expert, int row, std::int64_t column) {
  return static_cast<std::uint8_t*>(const_cast<void*>(array.data)) + array.offset(expert, row, column);
}

class PackedTileReader : public TilePlace {
 public:
  using TilePlace::TilePlace;

  __device__ void read_codes() const {
    for (int word = 0; word < bits(); ++word) {
      const std::uint32_t value = word_at(word);
      for_each_code(word, [&](int field, int half, int row, int column) {
        if (column >= packing_.k) return;  // an engine that has released its memory gives it back with other contents
        std::uint32_t code = value >> field * bits() & ((1U << bits()) - 1);
        if (fp4_for_bf16()) {
          const std::uint32_t as_bf16 = take_fp4_pair(value, field % 4) >> field / 4 * 16;
          code = (as_bf16 >> 12 & 8) | (as_bf16 >> 6 & 7);
        }
        // In act-order the two codes of a byte belong to different threads.
        const int per_word = 32 / bits();
        auto* words = reinterpret_cast<std::uint32_t*>(byte_at(packing_.matrices[half].weight, expert_, row, 0));
        atomicOr(words + column / per_word, code << column % per_word * bits());
      });
    }
  }

  /// A group that spans several tiles is in each of them, and is read where it begins.
  __device__ void read_scales() const {
    const int row_pair = threadIdx.x / 4;
    const int half = threadIdx.x % 2;
    const int group = threadIdx.x / 2 % 2;
    const WeightReader& matrix = packing_.matrices[half];
    const int row = feature(half);
    if (row >= packing_.features || group >= packed_.groups) return;
    const auto begins_group = [&](int column) { return column < packing_.k && column % matrix.group_size == 0; };
    const int column = first_column_ + group * 32;
    if (packed_.codes == Codes::kNvFp4) {
      for (int i = 0; i < 2; ++i) {
        if (!begins_group(column + i * 16)) continue;
        *byte_at(matrix.scales, expert_, row, (column + i * 16) / matrix.group_size) =
            tile_[packed_.scales_offset(0) + row_pair * 8 + group * 4 + half * 2 + i];
      }
      return;
    }
    if (!begins_group(column)) return;
    const std::int64_t index = column / matrix.group_size;
    const float stored = load_float(tile_ + packed_.scales_offset(group), packing_.dtype, row_pair * 2 + half);
    const int shift = excess_bits(packed_.codes, half) - exponent_deficit(packed_.codes, packing_.dtype);
    const float scale = ldexpf(stored, shift) * packed_.matrix_scales[expert_ * 2 + half];
    if (matrix.scales.dtype == DType::kF8E8M0) {
      *byte_at(matrix.scales, expert_, row, index) = static_cast<std::uint8_t>(__float_as_uint(scale) >> 23);
    } else {
      store_float(const_cast<void*>(matrix.scales.data), matrix.scales.dtype, matrix.scales.offset(expert_, row, index),
                  scale);
    }
    if (matrix.zeros) {
      *byte_at(matrix.zeros, expert_, row, index) = tile_[packed_.zeros_offset(group) + row_pair * 2 + half];
    }
  }
};

__global__ void __launch_bounds__(kPackedTileThreads) unpack_kernel(const __grid_constant__ Packing packing) {
  wait_for_previous_kernel();
  const PackedTileReader reader(packing, blockIdx.x);
  reader.read_codes();
  reader.read_scales();
}

}  // namespace

void launch_unpack(const Packing& packing, Stream stream) {
  launch(unpack_kernel, {dim3(packing.experts * packing.packed.m_tiles * packing.packed.k_tiles), kPackedTileThreads},
         stream, packing);
}

}  // namespace moiety::cuda
