// The epilogue of down's transposed GEMM. It takes the gradient of the activations on through the activation, while
// other SMs multiply. As a kernel of its own this step would be bound by memory, with the tensor cores idle.
#pragma once

#include "backends/cuda/experts/grouped/row_writer.cuh"
#include "backends/cuda/gemm/activation_slope.cuh"

namespace moiety::cuda {

/// Brings a work's pre-activations to L2. The weight producers call it, since they are a few stages ahead.
template <class Shape>
__device__ __forceinline__ void prefetch_preactivations(const ExpertsParams& params, const Work& work, int warp) {
  const ActivationGradient& gradient = params.activation_gradient;
  if (gradient.kept.rows == nullptr) return;
  const int* pairs = params.sets[work.set].pair_of_row + work.first_row;
  const int first = work.first_warpgroup * Shape::kWarpgroupRows;
  const int end = min(first + work.warpgroups * Shape::kWarpgroupRows, gradient.kept.pitch);
#pragma unroll 3
  for (int row = warp * kWarpSize + lane_index(); row < work.rows; row += Shape::kWeightWarps * kWarpSize) {
    const std::uint16_t* gates = gradient.kept_row(pairs[row]);
#pragma unroll 1
    for (int feature = first; feature < end; feature += 64) {
      prefetch_to_l2(gates + feature);
      if (gradient.gated) prefetch_to_l2(gates + gradient.kept.pitch + feature);
    }
  }
}

/// A thread takes eight features of one or two of each sixteen rows. Features past the last have a gradient of zero.
template <class Shape, DType Type>
class GradientWriter {
 public:
  __device__ __forceinline__ GradientWriter(EpilogueBufferTurns<Shape>& buffers, const ExpertsParams& params,
                                            const Work& work, int warp)
      : buffers_(buffers), params_(params), gemm_(work.gemm(params)), warp_(warp) {
    const int thread = warp % 4 * kWarpSize + lane_index();
    const int row = thread / kChunks;
    feature_ = (work.first_warpgroup + warp / 4) * Shape::kWarpgroupRows + thread % kChunks * 8;
    first_row_ = work.first_row + row;
    rows_ = feature_ < params.activation_gradient.padded_width ? work.rows - row : 0;
    pairs_ = params.sets[work.set].pair_of_row + first_row_;
    read_offset_ = row * kPitch + thread % kChunks * 16;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) next_[i].next_pair = pair_of(i * kRowsAtOnce);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) next_[i] = load(i * kRowsAtOnce, next_[i].next_pair);
  }

  /// For each sixteen tokens in turn.
  __device__ __forceinline__ void write(SixteenTokens<Shape::kMTiles>& tokens) {
    const std::uint8_t* buffer = buffers_.template transpose<Type, false>(tokens, warp_ % 4 * 32, warp_ / 4);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = tokens.first_row + i * kRowsAtOnce;
      write_row(row, *reinterpret_cast<const uint4*>(buffer + read_offset_ + i * kRowsAtOnce * kPitch), next_[i]);
      next_[i] = load(row + 16, next_[i].next_pair);
    }
  }

 private:
  /// They are loaded sixteen rows ahead, and their pair sixteen before that, to hide L2's latency.
  struct Inputs {
    uint4 gates;
    uint4 ups;
    float weight;
    int next_pair;
  };

  __device__ __forceinline__ int pair_of(int row) const { return row < rows_ ? pairs_[row] : 0; }

  __device__ __forceinline__ Inputs load(int row, int pair) const {
    const ActivationGradient& gradient = params_.activation_gradient;
    if (row >= rows_ || feature_ >= gemm_.features) return {};
    const std::uint16_t* gates = gradient.kept_row(pair) + feature_;
    return {__ldcs(reinterpret_cast<const uint4*>(gates)),
            gradient.gated ? __ldcs(reinterpret_cast<const uint4*>(gates + gradient.kept.pitch)) : uint4{},
            gemm_.scale_of_row[first_row_ + row], pair_of(row + 16)};
  }

  __device__ __forceinline__ void write_row(int row, const uint4& gradients, const Inputs& inputs) const {
    const ActivationGradient& gradient = params_.activation_gradient;
    std::uint32_t results[3][4];  // the gradients of the first matrix and of the second, and the weighted activations
    float share = 0;
    with_slopes(params_.activation, [&](auto slope_of_gate, auto slope_of_up) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        float values[3][2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float given = load_float(&gradients, Type, 2 * word + i);
          const Slope gate = slope_of_gate(load_float(&inputs.gates, Type, 2 * word + i));
          const Slope up = slope_of_up(load_float(&inputs.ups, Type, 2 * word + i));
          const float factor = gradient.gated ? up.value : 1;
          const float weighted = inputs.weight * given;
          share = fmaf(given, gate.value * factor, share);
          values[0][i] = weighted * factor * gate.derivative;
          values[1][i] = weighted * gate.value * up.derivative;
          values[2][i] = inputs.weight * (gate.value * factor);
        }
#pragma unroll
        for (int i = 0; i < 3; ++i) results[i][word] = arch::pack<Type>(values[i][0], values[i][1]);
      }
    });
#pragma unroll
    for (int distance = 1; distance < ActivationGradient::kShareFeatures / 8; distance *= 2) {
      share += __shfl_xor_sync(kAllLanes, share, distance);
    }
    if (row >= rows_) return;

    const auto store = [&](std::uint16_t* to, int i) {
      *reinterpret_cast<uint4*>(to + feature_) = {results[i][0], results[i][1], results[i][2], results[i][3]};
    };
    const std::int64_t sorted = first_row_ + row;
    std::uint16_t* gate_up = gradient.gate_up + sorted * (gradient.gated ? 2 : 1) * gradient.padded_width;
    store(gate_up, 0);
    if (gradient.gated) store(gate_up + gradient.padded_width, 1);
    if (feature_ < gemm_.features) store(static_cast<std::uint16_t*>(gemm_.output) + sorted * gemm_.output_pitch, 2);
    if (feature_ % ActivationGradient::kShareFeatures == 0) {
      gradient.shares_of(first_row_ + row)[feature_ / ActivationGradient::kShareFeatures] = share;
    }
  }

  static constexpr int kChunks = Shape::kWarpgroupRows / 8;
  static constexpr int kRowsAtOnce = 128 / kChunks;
  static constexpr int kOwnRows = 16 / kRowsAtOnce;
  static constexpr int kPitch = EpilogueBuffers<Shape>::kPitch;

  EpilogueBufferTurns<Shape>& buffers_;
  const ExpertsParams& params_;
  const GemmParams& gemm_;
  const int warp_;
  int feature_;
  int first_row_;
  int rows_;
  const int* pairs_;
  int read_offset_;
  Inputs next_[kOwnRows];
};

}  // namespace moiety::cuda
