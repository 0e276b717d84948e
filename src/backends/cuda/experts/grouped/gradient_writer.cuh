// The epilogue of down's transposed GEMM. It takes the gradient of the activations on through the activation, while
// other SMs multiply. As a kernel of its own this step would be bound by memory, with the tensor cores idle.
#pragma once

#include "backends/cuda/arch/mma.cuh"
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

/// As `SixteenTokens`, in half the registers.
template <class Shape, DType Type>
struct RoundedTokens {
  std::uint32_t words[Shape::kMTiles * 4];

  template <DType>
  __device__ __forceinline__ std::uint32_t packed(int m_tile, int eight, int half) const {
    return words[m_tile * 4 + eight * 2 + half];
  }

  // Registers cannot be indexed at run time. The volatile moves keep this a tree of branches.
  template <int Low = 0, int High = Shape::kTileRows / 16 - 1>
  __device__ __forceinline__ void pick(const Accumulators<Shape>& acc, int index) {
    if constexpr (Low == High) {
#pragma unroll
      for (int i = 0; i < Shape::kMTiles * 4; ++i) {
        float two[2];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          asm volatile("mov.f32 %0, %1;" : "=f"(two[j]) : "f"(acc.values[i / 4][8 * Low + i % 4 * 2 + j]));
        }
        words[i] = arch::pack<Type>(two[0], two[1]);
      }
    } else if (index <= (Low + High) / 2) {
      pick<Low, (Low + High) / 2>(acc, index);
    } else {
      pick<(Low + High) / 2 + 1, High>(acc, index);
    }
  }
};

/// A thread takes eight features of one or two of each sixteen rows. Features past the last have a gradient of zero.
template <class Shape, DType Type>
class GradientWriter {
 public:
  __device__ __forceinline__ GradientWriter(EpilogueBufferTurns<Shape>& buffers, const ExpertsParams& params,
                                            const Work& work, int warp)
      : buffers_(buffers), params_(params), gemm_(params.sets[first_lane(work.set)].gemms[kDownPhase]), warp_(warp) {
    const int thread = warp % 4 * kWarpSize + lane_index();
    const int row = thread / kChunks;
    feature_ = (work.first_warpgroup + warp / 4) * Shape::kWarpgroupRows + thread % kChunks * 8;
    first_row_ = work.first_row + row;
    rows_ = feature_ < params.activation_gradient.padded_width ? work.rows - row : 0;
    pairs_ = params.sets[first_lane(work.set)].pair_of_row;
    read_offset_ = row * kPitch + thread % kChunks * 16;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) next_[i].next_pair = pair_of(i * kRowsAtOnce);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) next_[i] = load(i * kRowsAtOnce, next_[i].next_pair);
  }

  __device__ __forceinline__ void write(const Accumulators<Shape>& acc, int rows) {
    with_slopes(
        params_.activation, [&](auto slope_of_gate, auto slope_of_up) __attribute__((always_inline)) {
#pragma unroll 1
          for (int first = 0; first < rows; first += 16) {
            RoundedTokens<Shape, Type> tokens;
            tokens.pick(acc, first / 16);
            const std::uint8_t* buffer = buffers_.template transpose<Type, false>(tokens, warp_ % 4 * 32, warp_ / 4);
#pragma unroll
            for (int i = 0; i < kOwnRows; ++i) {
              const uint4 gradients = *reinterpret_cast<const uint4*>(buffer + read_offset_ + i * kRowsAtOnce * kPitch);
              const Results results = differentiate(gradients, next_[i], slope_of_gate, slope_of_up);
              store(first + i * kRowsAtOnce, results);
              next_[i] = load(first + 16 + i * kRowsAtOnce, next_[i].next_pair);
            }
          }
        });
  }

 private:
  /// They are loaded sixteen rows ahead, and their pair sixteen before that, to hide L2's latency.
  struct Inputs {
    uint4 gates;
    uint4 ups;
    float weight;
    int next_pair;
  };

  __device__ __forceinline__ int pair_of(int row) const { return row < rows_ ? pairs_[first_row_ + row] : 0; }

  __device__ __forceinline__ Inputs load(int row, int pair) const {
    const ActivationGradient& gradient = params_.activation_gradient;
    if (row >= rows_ || feature_ >= gemm_.features) return {};
    const std::uint16_t* gates = gradient.kept_row(pair) + feature_;
    return {__ldcs(reinterpret_cast<const uint4*>(gates)),
            gradient.gated ? __ldcs(reinterpret_cast<const uint4*>(gates + gradient.kept.pitch)) : uint4{},
            gemm_.scale_of_row[first_row_ + row], pair_of(row + 16)};
  }

  struct Results {
    std::uint32_t words[3][4];  // the gradients of the first matrix and of the second, and the weighted activations
    float share;
  };

  __device__ __forceinline__ static float value_of(const uint4& eight, int index) {
    const std::uint32_t word = index < 2 ? eight.x : index < 4 ? eight.y : index < 6 ? eight.z : eight.w;
    if (Type == DType::kBF16) return __uint_as_float(index % 2 == 0 ? word << 16 : word & 0xFFFF0000);
    return load_float(&word, Type, index % 2);
  }

  template <class OfGate, class OfUp>
  __device__ __forceinline__ Results differentiate(const uint4& gradients, const Inputs& inputs, OfGate slope_of_gate,
                                                   OfUp slope_of_up) const {
    Results results{};
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      float values[3][2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float given = value_of(gradients, 2 * word + i);
        const Slope gate = slope_of_gate(value_of(inputs.gates, 2 * word + i));
        const Slope up = slope_of_up(value_of(inputs.ups, 2 * word + i));
        const float factor = params_.activation_gradient.gated ? up.value : 1;
        const float weighted = inputs.weight * given;
        results.share = fmaf(given, gate.value * factor, results.share);
        values[0][i] = weighted * factor * gate.derivative;
        values[1][i] = weighted * gate.value * up.derivative;
        values[2][i] = inputs.weight * (gate.value * factor);
      }
#pragma unroll
      for (int i = 0; i < 3; ++i) results.words[i][word] = arch::pack<Type>(values[i][0], values[i][1]);
    }
#pragma unroll
    for (int distance = 1; distance < ActivationGradient::kShareFeatures / 8; distance *= 2) {
      results.share += __shfl_xor_sync(kAllLanes, results.share, distance);
    }
    return results;
  }

  __device__ __forceinline__ void store(int row, const Results& results) const {
    const ActivationGradient& gradient = params_.activation_gradient;
    const auto store_if = [&](bool wanted, const void* rows, int column, int pitch, int index) {
      const void* to = arch::row_address(static_cast<const std::uint16_t*>(rows) + column, first_row_ + row, 2 * pitch);
      if (wanted && row < rows_) arch::store_global(to, arch::as_operand(results.words[index]));
    };
    const int pitch = gradient.padded_width * (gradient.gated ? 2 : 1);
    store_if(true, gradient.gate_up, feature_, pitch, 0);
    store_if(gradient.gated, gradient.gate_up, gradient.padded_width + feature_, pitch, 1);
    store_if(feature_ < gemm_.features, gemm_.output, feature_, gemm_.output_pitch, 2);
    if (row < rows_ && feature_ % ActivationGradient::kShareFeatures == 0) {
      const void* to = arch::row_address(gradient.shares + feature_ / ActivationGradient::kShareFeatures,
                                         first_row_ + row, gradient.shares_per_row() * sizeof(float));
      arch::store_global(to, results.share);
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
