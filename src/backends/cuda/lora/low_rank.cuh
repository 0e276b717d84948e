// One token's LoRA update, by one block, without tensor cores. No sum's order depends on strides, alignment or the
// block's size.
#pragma once

#include <cstdint>

#include "backends/cuda/arch/warp.cuh"
#include "core/adapter_table.hpp"
#include "moiety/config.hpp"

namespace moiety::cuda {

/// A vector of floats of any type.
struct Row {
  const void* data;
  std::int64_t stride;
  DType dtype;

  __device__ Row(const void* base, DType type, std::int64_t offset, std::int64_t step = 1)
      : data(static_cast<const char*>(base) + offset * size_of(type)), stride(step), dtype(type) {}
  __device__ Row(const Strided& matrix, std::int64_t row)
      : Row(matrix.data, matrix.dtype, matrix.offset(row, 0), matrix.column_stride) {}

  __device__ bool packed() const { return stride == 1 && reinterpret_cast<std::uintptr_t>(data) % 16 == 0; }
};

struct Octet {
  float values[8];
};

template <DType kType>
__device__ __forceinline__ Octet widened(const uint4& bits) {
  const unsigned words[] = {bits.x, bits.y, bits.z, bits.w};
  Octet octet;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const auto half = static_cast<std::uint16_t>(words[i / 2] >> i % 2 * 16);
    octet.values[i] = kType == DType::kBF16 ? from_bf16(half) : from_f16(half);
  }
  return octet;
}

/// Eight values from `begin`, a multiple of 8. Those at `size` or later are zero, and are not read.
__device__ __forceinline__ Octet load_octet(const Row& row, int begin, int size) {
  if (row.packed() && begin + 8 <= size) {
    if (row.dtype == DType::kF32) {
      const float4* from = static_cast<const float4*>(row.data) + begin / 4;
      const float4 low = from[0];
      const float4 high = from[1];
      return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }
    const uint4 bits = static_cast<const uint4*>(row.data)[begin / 8];
    return row.dtype == DType::kBF16 ? widened<DType::kBF16>(bits) : widened<DType::kF16>(bits);
  }
  Octet octet;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    octet.values[i] = begin + i < size ? load_float(row.data, row.dtype, (begin + i) * row.stride) : 0;
  }
  return octet;
}

__device__ __forceinline__ float add_products(float sum, const Octet& a, const Octet& b) {
#pragma unroll
  for (int i = 0; i < 8; ++i) sum = fmaf(a.values[i], b.values[i], sum);
  return sum;
}

// A lane's share of a dot product of packed 16-bit rows, with many loads in flight.
template <DType kType>
__device__ __forceinline__ float lane_dot(const uint4* a, const uint4* b, int octets) {
  constexpr int kInFlight = 4;
  float sum = 0;
#pragma unroll 1
  for (int first = lane_index(); first < octets; first += kInFlight * kWarpSize) {
    uint4 a_bits[kInFlight];
    uint4 b_bits[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int at = first + i * kWarpSize;
      a_bits[i] = at < octets ? a[at] : uint4{};
      b_bits[i] = at < octets ? b[at] : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sum = add_products(sum, widened<kType>(a_bits[i]), widened<kType>(b_bits[i]));
  }
  return sum;
}

__device__ __forceinline__ float warp_dot(const Row& a, const Row& b, int size) {
  float sum = 0;
  if (a.dtype == b.dtype && a.dtype != DType::kF32 && a.packed() && b.packed() && size % 8 == 0) {
    const auto* a_bits = static_cast<const uint4*>(a.data);
    const auto* b_bits = static_cast<const uint4*>(b.data);
    sum = a.dtype == DType::kBF16 ? lane_dot<DType::kBF16>(a_bits, b_bits, size / 8)
                                  : lane_dot<DType::kF16>(a_bits, b_bits, size / 8);
  } else {
#pragma unroll 1
    for (int begin = lane_index() * 8; begin < size; begin += 8 * kWarpSize) {
      sum = add_products(sum, load_octet(a, begin, size), load_octet(b, begin, size));
    }
  }
  return warp_sum(sum);
}

/// One expert's scale * B A, of which the first `rank` ranks count.
struct LowRank {
  Factors factors;
  DType dtype;
  int expert;
  int rank;
  int in;
  int out;
};

/// Calls emit(i, value) once for each output, on some thread. The whole block calls it, with the same arguments. The
/// first barrier lies between the warps' writes of `shrunk` and all threads' reads, and the second lets the caller use
/// it again, or read what `emit` wrote.
template <class Emit>
__device__ __forceinline__ void apply_low_rank(const LowRank& map, const Row& input, Emit emit) {
  __shared__ Octet shrunk[kMaxRank / 8];
  const Factors& factors = map.factors;
  const int threads = static_cast<int>(blockDim.x);
#pragma unroll 1
  for (int r = warp_index(); r < round_up(map.rank, 8); r += threads / kWarpSize) {
    const Row a(factors.a, map.dtype, map.expert * factors.a_expert_stride + std::int64_t{r} * factors.a_row_stride);
    const float value = r < map.rank ? warp_dot(a, input, map.in) : 0;
    if (lane_index() == 0) shrunk[r / 8].values[r % 8] = value;
  }
  __syncthreads();
#pragma unroll 1
  for (int i = static_cast<int>(threadIdx.x); i < map.out; i += threads) {
    const Row b(factors.b, map.dtype, map.expert * factors.b_expert_stride + std::int64_t{i} * factors.b_row_stride);
    float sum = 0;
#pragma unroll 1
    for (int r = 0; r < map.rank; r += 8) sum = add_products(sum, load_octet(b, r, map.rank), shrunk[r / 8]);
    emit(i, __fmul_rn(factors.scale, sum));
  }
  __syncthreads();
}

}  // namespace moiety::cuda
