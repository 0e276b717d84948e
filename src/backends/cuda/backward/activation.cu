#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/backward/activation.hpp"
#include "backends/cuda/gemm/activation.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {
namespace {

constexpr int kThreads = 128;  // a warp for each pair
constexpr int kWarps = kThreads / kWarpSize;

/// A function's value and its derivative.
struct Slope {
  float value;
  float derivative;
};

/// Of v * sigmoid(2 z), where `dz` is z's derivative.
__device__ __forceinline__ Slope slope_times_sigmoid(float v, float z, float dz) {
  const float tanh = arch::fast_tanh(z);
  const float sigmoid = fmaf(0.5F, tanh, 0.5F);
  return {v * sigmoid, fmaf(0.5F * v * dz, fmaf(-tanh, tanh, 1), sigmoid)};
}

template <ActivationKind Kind>
__device__ __forceinline__ Slope slope_of(const Activation& activation, float unclamped) {
  const float v = arch::minimum(unclamped, activation.limit);
  Slope slope;
  if constexpr (Kind == ActivationKind::kSilu) {
    slope = slope_times_sigmoid(v, 0.5F * activation.alpha * v, 0.5F * activation.alpha);
  } else if constexpr (Kind == ActivationKind::kGeluTanh) {
    slope = slope_times_sigmoid(v, v * fmaf(v * v, kGeluCubic, kGeluLinear), fmaf(v * v, 3 * kGeluCubic, kGeluLinear));
  } else if constexpr (Kind == ActivationKind::kGelu) {
    const float below = fmaf(0.5F, erff(v * 0.7071067812F), 0.5F);
    slope = {v * below, fmaf(v * 0.3989422804F, __expf(-0.5F * v * v), below)};
  } else {
    slope = {v * arch::maximum(v, 0), 2 * arch::maximum(v, 0)};
  }
  if (unclamped > activation.limit) slope.derivative = 0;
  return slope;
}

__device__ __forceinline__ uint4* eight_at(const Rows& rows, int row, int column) {
  return reinterpret_cast<uint4*>(rows.data + row * rows.pitch + column);
}

template <DType Type>
__device__ __forceinline__ uint4 packed(const float (&values)[8]) {
  return {arch::pack<Type>(values[0], values[1]), arch::pack<Type>(values[2], values[3]),
          arch::pack<Type>(values[4], values[5]), arch::pack<Type>(values[6], values[7])};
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

/// Returns this lane's share of the activations times their gradient.
template <DType Type, ActivationKind Kind, bool Gated>
__device__ __forceinline__ float differentiate(const ActivationGradient& params, const OwnPair& pair) {
  const Activation& activation = params.activation;
  const float weight = pair.weight * params.scale;
  const auto* kept =
      reinterpret_cast<const uint4*>(params.kept.rows + std::int64_t{pair.index} * params.kept.pitch * (Gated ? 2 : 1));
  float share = 0;
  for (int first = lane_index() * 8; first < params.padded_width; first += kWarpSize * 8) {
    float results[3][8] = {};  // the gradients of the first matrix and of the second, and the weighted activations
    if (first < params.width) {
      const uint4 gradients = *eight_at(params.hidden, pair.row, first);
      const uint4 gates = __ldcs(kept + first / 8);
      const uint4 ups = Gated ? __ldcs(kept + (params.kept.pitch + first) / 8) : uint4{};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (first + i >= params.width) continue;
        const float gradient = load_float(&gradients, Type, i);
        const Slope gate = slope_of<Kind>(activation, load_float(&gates, Type, i));
        const float up = load_float(&ups, Type, i);
        const float factor = Gated ? clamp_up(activation, up) : 1;
        share = fmaf(gradient, gate.value * factor, share);
        results[0][i] = weight * gradient * gate.derivative * factor;
        results[1][i] = fabsf(up) > activation.limit ? 0 : weight * gradient * gate.value;
        results[2][i] = weight * gate.value * factor;
      }
      *eight_at(params.hidden, pair.row, first) = packed<Type>(results[2]);
    }
    *eight_at(params.gate_up, pair.row, first) = packed<Type>(results[0]);
    if (Gated) *eight_at(params.gate_up, pair.row, params.padded_width + first) = packed<Type>(results[1]);
  }
  return share;
}

/// This lane's share of down's bias times the output's gradient.
template <DType Type>
__device__ float share_of_bias(const ActivationGradient& params, const OwnPair& pair) {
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

template <DType Type, ActivationKind Kind>
__global__ void __launch_bounds__(kThreads, 8) activation_kernel(const __grid_constant__ ActivationGradient params) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const OwnPair pair(params.pairs);
  float share = 0;
  if (pair.row >= 0) {
    share =
        params.gated ? differentiate<Type, Kind, true>(params, pair) : differentiate<Type, Kind, false>(params, pair);
    if (params.down_bias && params.pairs.weights_gradient) share += share_of_bias<Type>(params, pair);
  }
  pair.write_gradient(share * params.scale);
}

template <DType Type>
auto activation_kernel_for(ActivationKind kind) {
  switch (kind) {
    case ActivationKind::kSilu:
      return activation_kernel<Type, ActivationKind::kSilu>;
    case ActivationKind::kGeluTanh:
      return activation_kernel<Type, ActivationKind::kGeluTanh>;
    case ActivationKind::kGelu:
      return activation_kernel<Type, ActivationKind::kGelu>;
    default:
      return activation_kernel<Type, ActivationKind::kRelu2>;
  }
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

void launch_activation_gradient(const ActivationGradient& params, Stream stream) {
  const auto kernel_for =
      params.pairs.dtype == DType::kBF16 ? activation_kernel_for<DType::kBF16> : activation_kernel_for<DType::kF16>;
  launch(kernel_for(params.activation.kind), shape_for(params.pairs), stream, params);
}

void launch_input_weight_gradient(const InputWeightGradient& params, Stream stream) {
  launch(params.pairs.dtype == DType::kBF16 ? input_weight_kernel<DType::kBF16> : input_weight_kernel<DType::kF16>,
         shape_for(params.pairs), stream, params);
}

}  // namespace moiety::cuda
