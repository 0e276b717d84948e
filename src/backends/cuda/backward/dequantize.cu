#include "backends/cuda/arch/sm80.cuh"
#include "backends/cuda/backward/dequantize.hpp"
#include "backends/cuda/gemm/dequantize.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kWindow = 1024;  // the columns that a block writes

/// The padding avoids bank conflicts.
using Window = std::uint16_t[16][kWindow + 8];

__device__ std::uint16_t* row_of(const Dequantization& params, int expert, int matrix, int row) {
  const FrozenMatrices& from = params.from;
  return params.to + ((std::int64_t{expert} * from.count + matrix) * from.out + row) * round_up(from.in, 8);
}

/// Fills the window with the sixteen rows that one warp of the forward's mainloop has of an m-tile. In act-order any
/// k-tile may hold some of the window's columns.
template <DType Type, Codes Kind>
__device__ void fill_window(const PackedTiles& packed, int expert, int sixteen, int first_column, Window& window) {
  const Dequantizer<Type, Kind> dequantizer(packed, sixteen % 4);
  const float2 scales = reinterpret_cast<const float2*>(packed.matrix_scales)[expert];
  const std::uint8_t* tiles =
      packed.data + (std::int64_t{expert} * packed.m_tiles + sixteen / 4) * packed.k_tiles * packed.bytes;
  const auto for_each_pair = [&](int k_tile, auto visit) {
    WeightFragments fragments;
    dequantizer.dequantize(tiles + std::int64_t{k_tile} * packed.bytes, ~0U, fragments);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const std::uint32_t bits = fragments[i / 4][i % 4];
      const float scale = i % 2 == 0 ? scales.x : scales.y;
      visit(i % 2, i / 2 * 8 + lane_index() % 4 * 2,
            arch::pack<Type>(load_float(&bits, Type, 0) * scale, load_float(&bits, Type, 1) * scale));
    }
  };
  const int row = lane_index() / 4;
  if (!is_integer(Kind) || packed.order == nullptr) {
#pragma unroll 2
    for (int at = warp_index() * kTileK; at < kWindow; at += kWarps * kTileK) {
      for_each_pair(min((first_column + at) / kTileK, packed.k_tiles - 1), [&](int half, int position, auto pair) {
        *reinterpret_cast<std::uint32_t*>(&window[half * 8 + row][at + position]) = pair;
      });
    }
    return;
  }
  const std::uint16_t* order = packed.order + std::int64_t{expert} * packed.walked_k_tiles() * kTileK;
  for (int k_tile = warp_index(); k_tile < packed.k_tiles; k_tile += kWarps) {
    for_each_pair(k_tile, [&](int half, int position, std::uint32_t pair) {
      const int walked = packed.two_orders ? 2 * k_tile + half : k_tile;
      const std::uint32_t columns = *reinterpret_cast<const std::uint32_t*>(order + walked * kTileK + position);
#pragma unroll
      for (int shift = 0; shift < 32; shift += 16) {
        const unsigned column = (columns >> shift & 0xFFFF) - first_column;
        if (column < kWindow) window[half * 8 + row][column] = pair >> shift;
      }
    });
  }
}

template <DType Type>
__global__ void __launch_bounds__(kThreads) from_packed_kernel(const __grid_constant__ Dequantization params) {
  __shared__ alignas(16) Window window;
  const FrozenMatrices& from = params.from;
  const int windows = ceil_div(from.in, kWindow);
  const int sixteen = blockIdx.x / windows;
  const int first_column = blockIdx.x % windows * kWindow;
  with_codes(from.packed.codes, [&](auto codes) {
    fill_window<Type, codes.value>(from.packed, params.first_expert + blockIdx.y, sixteen, first_column, window);
  });
  __syncthreads();
  wait_for_previous_kernel();
  // These kernels write weights, but the transposed GEMM that reads them always waits first.
  let_next_kernel_start();
  static_assert(kThreads * 8 == kWindow);
  const int column = threadIdx.x * 8;
  if (first_column + column >= from.in) return;
#pragma unroll
  for (int row = 0; row < 16; ++row) {
    // Gate and up take turns in eights.
    const int feature = from.count == 2 ? sixteen * 8 + row % 8 : sixteen * 16 + row;
    if (feature >= from.out) continue;
    *reinterpret_cast<uint4*>(row_of(params, blockIdx.y, from.count == 2 ? row / 8 : 0, feature) + first_column +
                              column) = *reinterpret_cast<const uint4*>(&window[row][column]);
  }
}

/// A warp for each row, of FP8 weights that are not packed or of plain ones with another dtype or awkward strides.
template <DType Type>
__global__ void __launch_bounds__(kThreads) from_tensors_kernel(const __grid_constant__ Dequantization params) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const FrozenMatrices& from = params.from;
  const int index = blockIdx.x * kWarps + warp_index();
  if (index >= from.count * from.out) return;
  const WeightReader& reader = from.readers[index / from.out];
  const int expert = params.first_expert + blockIdx.y;
  const int row = index % from.out;
  auto* to = reinterpret_cast<uint4*>(row_of(params, blockIdx.y, index / from.out, row));
  const bool fp8 = reader.format == WeightFormat::kFp8;
  for (int first = lane_index() * 8; first < from.in; first += kWarpSize * 8) {
    // Their groups are multiples of 128 inputs.
    const float scale = fp8 ? reader.scale(expert, row, first / static_cast<int>(reader.group_size)) : 1;
    const std::int64_t start = reader.weight.offset(expert, row, 0);
    uint4 values;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const std::int64_t at = start + min(first + i, from.in - 1) * reader.weight.strides[2];
      store_float(&values, Type, i,
                  fp8 ? scale * from_e4m3(static_cast<const std::uint8_t*>(reader.weight.data)[at])
                      : load_float(reader.weight.data, reader.weight.dtype, at));
    }
    to[first / 8] = values;
  }
}

template <DType Type>
void launch_for(const Dequantization& params, Stream stream) {
  const FrozenMatrices& from = params.from;
  if (from.packed.codes != Codes::kNone) {
    const int blocks = ceil_div(from.count * from.out, 16) * ceil_div(from.in, kWindow);
    launch(from_packed_kernel<Type>, {dim3(blocks, params.experts), kThreads}, stream, params);
  } else {
    launch(from_tensors_kernel<Type>, {dim3(ceil_div(from.count * from.out, kWarps), params.experts), kThreads}, stream,
           params);
  }
}

}  // namespace

void launch_dequantize(const Dequantization& params, Stream stream) {
  (params.dtype == DType::kBF16 ? launch_for<DType::kBF16> : launch_for<DType::kF16>)(params, stream);
}

}  // namespace moiety::cuda
