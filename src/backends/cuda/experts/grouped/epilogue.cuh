// From a thread's finished sums to memory: scale, bias, activation and store.
#pragma once

#include "backends/cuda/experts/grouped/row_writer.cuh"
#include "backends/cuda/gemm/activation.cuh"

namespace moiety::cuda {

template <class Shape, DType Type>
class Epilogue {
 public:
  __device__ Epilogue(const Job& job, Staging<Shape>& staging, int warp) : job_(job), staging_{staging}, warp_(warp) {}

  /// `first_row` is the row, within the work, of the sums' first token.
  __device__ __forceinline__ void finish_shrink(const Sums<Shape>& sums, const Work& work, int first_row,
                                                int rows) const {
    if (warp_ >= work.strips) return;
    const StripSource& strip = work.shrunk_strips[warp_];
    const float scale = strip.scale;
    const int my_row = first_row + lane_index() / 4;
    const int low = strip.low - my_row;
    const int high = strip.high - my_row;
    const std::int64_t row = std::int64_t{strip.block} * job_.banks[work.bank].rows + work.first_row + my_row;
    auto* to = static_cast<std::uint32_t*>(work.product(job_).shrunk) + row * (kStripRanks / 2) + lane_index() % 4;
    sums.template unrolled<1>(rows, [&](SixteenTokens<1>& tokens) {
#pragma unroll
      for (float& value : tokens.values[0]) value *= scale;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const std::uint32_t two_ranks = ptx::transpose_8x8(tokens.packed<Type>(0, i / 2, i % 2));
        const int offset = tokens.first_row + i / 2 * 8;
        if (low <= offset && offset < high) to[offset * (kStripRanks / 2) + i % 2 * 4] = two_ranks;
      }
    });
  }

  __device__ __forceinline__ void finish_multiply(const Sums<Shape>& sums, const Work& work, int rows) {
    const Product& product = work.product(job_);
    const bool bare =
        product.form == Output::kRows && product.scale_of_row == nullptr && !product.bias[0] && !product.bias[1];
    // Most layers take one of the first two ways, which are short enough to unroll.
    if (bare && work.phase == kDownPhase) {
      RowWriter<Shape, Type, false> writer(staging_, product, work, warp_);
      sums.unrolled(rows, [&](Tokens& tokens) { writer.write(tokens); });
    } else if (bare && product.paired && is_plain_silu(job_.activation)) {
      RowWriter<Shape, Type, true, true> writer(staging_, product, work, warp_);
      sums.unrolled(rows, [&, swapped = product.gate_is_second](Tokens& tokens) {
        tokens.for_each([&](int /*block*/, int /*row*/, float& first, float& second) {
          first = plain_swiglu(swapped ? second : first, swapped ? first : second);
        });
        writer.write(tokens);
      });
    } else if (product.paired) {
      finish_any<true>(sums, product, work, rows);
    } else {
      finish_any<false>(sums, product, work, rows);
    }
  }

 private:
  using Tokens = SixteenTokens<Shape::kBlocks>;

  template <bool Paired>
  __device__ __forceinline__ void finish_any(const Sums<Shape>& sums, const Product& product, const Work& work,
                                             int rows) {
    float biases[Shape::kBlocks][2];
#pragma unroll
    for (int i = 0; i < 2 * Shape::kBlocks; ++i) {
      const Strided& bias = product.bias[Paired ? i % 2 : 0];
      const int feature = Sums<Shape>::feature_of(product, work.first_group, warp_, i / 2, i % 2);
      biases[i / 2][i % 2] = bias && feature < product.features ? bias.value(work.expert, feature) : 0;
    }
    RowWriter<Shape, Type, Paired, true> writer(staging_, product, work, warp_);
    sums.rolled(rows, [&](Tokens& tokens) {
      const float* scales = product.scale_of_row;
      tokens.for_each([&](int block, int row, float& first, float& second) {
        const float scale = scales != nullptr ? scales[work.first_row + min(row, rows - 1)] : 1;
        first = fmaf(first, scale, biases[block][0]);
        second = fmaf(second, scale, biases[block][1]);
      });
      if (product.form == Output::kRaw) return store_raw(tokens, product, work);
      if (work.phase == kUpPhase) activate<Paired>(tokens, product.gate_is_second);
      writer.write(tokens);
    });
  }

  /// A paired product's result is left in the first half.
  template <bool Paired>
  __device__ __forceinline__ void activate(Tokens& tokens, bool gate_is_second) const {
    with_function(job_.activation, [&](auto function) {
      tokens.for_each([&](int /*block*/, int /*row*/, float& first, float& second) {
        if constexpr (Paired) {
          first =
              function(gate_is_second ? second : first) * clamp_up(job_.activation, gate_is_second ? first : second);
        } else {
          first = function(first);
          second = function(second);
        }
      });
    });
  }

  __device__ __forceinline__ void store_raw(Tokens& tokens, const Product& product, const Work& work) const {
    const int features = product.features;
    tokens.for_each([&](int block, int row, float& first, float& second) {
      if (row >= work.rows) return;
      const int pair = job_.banks[work.bank].pair_of_row[work.first_row + row];
      float* to = static_cast<float*>(product.output) + pair * product.output_pitch;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int feature = Sums<Shape>::feature_of(product, work.first_group, warp_, block, half);
        const bool is_up = product.paired && (half == 1) != product.gate_is_second;
        if (feature < features) to[(is_up ? features : 0) + feature] = half == 0 ? first : second;
      }
    });
  }

  const Job& job_;
  StagingTurns<Shape> staging_;
  const int warp_;
};

}  // namespace moiety::cuda
