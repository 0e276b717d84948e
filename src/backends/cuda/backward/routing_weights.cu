#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/backward/routing_weights.hpp"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {
namespace {

constexpr int kThreads = 128;  // a warp for each pair
constexpr int kWarps = kThreads / kWarpSize;

__device__ __forceinline__ uint4* eight_at(const Rows& rows, int row, int column) {
  return reinterpret_cast<uint4*>(rows.data + row * rows.pitch + column);
}

/// This lane's share of the product of a row with `count` values, of which load(first) gives eight.
template <DType Type, class Load>
__device__ __forceinline__ float share_of_product(const Rows& rows, int row, int count, Load load) {
  float sum = 0;
#pragma unroll 4
  for (int first = lane_index() * 8; first < count; first += kWarpSize * 8) {
    const uint4 own = *eight_at(rows, row, first);
    const auto others = load(first);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += first + i < count ? load_float(&own, Type, i) * others(i) : 0;
  }
  return sum;
}

template <DType Type>
__device__ __forceinline__ float share_of_rows_product(const Rows& rows, int row, const Rows& other, int other_row,
                                                       int count) {
  return share_of_product<Type>(rows, row, count, [&](int first) {
    return [values = *eight_at(other, other_row, first)](int i) { return load_float(&values, Type, i); };
  });
}

/// A warp's pair.
class OwnPair {
 public:
  __device__ explicit OwnPair(const Pairs& pairs)
      : index(blockIdx.x * kWarps + warp_index()),
        token(index / pairs.top_k),
        choice(index % pairs.top_k),
        row(index < pairs.count ? pairs.row_of_pair[index] : kNone),
        weight(row >= 0 && pairs.weights ? pairs.weights.value(token, choice) : 1),
        pairs_(pairs) {}

  /// Sums the lanes' shares. A skipped pair gets zero, and one with a bad id NaN.
  __device__ void write_gradient(float share) const {
    if (!pairs_.weights_gradient || index >= pairs_.count) return;
    const float sum = row == kInvalid ? NAN : warp_sum(share);
    if (lane_index() == 0) pairs_.weights_gradient.set_value(token, choice, sum);
  }

  const int index;
  const int token;
  const int choice;
  const int row;
  const float weight;

 private:
  const Pairs& pairs_;
};

/// This lane's share of down's bias times the output's gradient.
template <DType Type>
__device__ float share_of_bias(const OutputWeightGradient& params, const OwnPair& pair) {
  const Strided& bias = params.down_bias;
  const int expert = params.experts.any() ? params.experts.expert_of(pair.token, pair.choice) : 0;
  const int row = pair.index / params.pairs_per_output;
  if (bias.dtype == Type && bias.column_stride == 1 && (bias.row_stride | params.outputs) % 8 == 0 &&
      reinterpret_cast<std::uintptr_t>(bias.data) % 16 == 0) {
    const Rows biases{static_cast<std::uint16_t*>(bias.data), bias.row_stride};
    return share_of_rows_product<Type>(params.output_gradient, row, biases, expert, params.outputs);
  }
  return share_of_product<Type>(params.output_gradient, row, params.outputs, [&](int first) {
    return [&, first](int i) { return bias.value(expert, min(first + i, params.outputs - 1)); };
  });
}

template <DType Type>
__global__ void __launch_bounds__(kThreads) output_weight_kernel(const __grid_constant__ OutputWeightGradient params) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const OwnPair pair(params.pairs);
  float share = 0;
  if (pair.row >= 0) {
    const float* shares = params.activation.shares_of(pair.row);
    for (int i = lane_index(); i < params.activation.shares_per_row(); i += kWarpSize) share += shares[i];
    if (params.down_bias) share += share_of_bias<Type>(params, pair);
  }
  pair.write_gradient(share * params.scale);
}

template <DType Type>
__global__ void __launch_bounds__(kThreads) input_weight_kernel(const __grid_constant__ InputWeightGradient params) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const OwnPair pair(params.pairs);
  float share = 0;
  if (pair.row >= 0) {
    if (params.pairs.weights_gradient) {
      share = share_of_rows_product<Type>(params.input, pair.token, params.input_gradient, pair.row, params.inputs);
    }
    // Each half of the warp takes one of the two kinds of shrunk rows.
    std::uint16_t* shrunk = params.shrunk[lane_index() / kChunkRanks];
#pragma unroll 4
    for (int plane = 0; plane < params.planes; ++plane) {
      const std::int64_t at = (std::int64_t{plane} * params.pairs.count + pair.row) * kChunkRanks + lane_index() % 16;
      store_float(shrunk, Type, at, load_float(shrunk, Type, at) * pair.weight);
    }
  }
  pair.write_gradient(share);
}

LaunchShape shape_for(const Pairs& pairs) { return {dim3(ceil_div(pairs.count, kWarps)), kThreads}; }

}  // namespace

void launch_output_weight_gradient(const OutputWeightGradient& params, Stream stream) {
  launch(params.pairs.dtype == DType::kBF16 ? output_weight_kernel<DType::kBF16> : output_weight_kernel<DType::kF16>,
         shape_for(params.pairs), stream, params);
}

void launch_input_weight_gradient(const InputWeightGradient& params, Stream stream) {
  launch(params.pairs.dtype == DType::kBF16 ? input_weight_kernel<DType::kBF16> : input_weight_kernel<DType::kF16>,
         shape_for(params.pairs), stream, params);
}

}  // namespace moiety::cuda
