// The epilogue, from a thread's accumulators to global memory: scale, bias, activation and store.
#pragma once

#include "backends/cuda/experts/grouped/gradient_writer.cuh"
#include "backends/cuda/gemm/activation.cuh"

namespace moiety::cuda {

template <class Shape, DType Type>
class Epilogue {
 public:
  __device__ Epilogue(const ExpertsParams& params, EpilogueBuffers<Shape>& buffers, int warp)
      : params_(params), buffers_{buffers}, warp_(warp) {}

  /// Stores a warp's rank chunk of shrunk rows, only for the tokens of that chunk's adapter. `first_row` is the row,
  /// within the work, of the accumulators' first token.
  __device__ __forceinline__ void finish_shrink(const Accumulators<Shape>& acc, const Work& work, int first_row,
                                                int rows) const {
    if (warp_ >= work.rank_chunks) return;
    const RankChunkSource& rank_chunk = work.chunks_to_shrink[warp_];
    const float scale = rank_chunk.scale;
    const int my_row = first_row + lane_index() / 4;
    const int low = rank_chunk.low - my_row;
    const int high = rank_chunk.high - my_row;
    const std::int64_t row = std::int64_t{rank_chunk.plane} * params_.sets[work.set].rows + work.first_row + my_row;
    auto* to = static_cast<std::uint32_t*>(work.gemm(params_).shrunk) + row * (kChunkRanks / 2) + lane_index() % 4;
    acc.template unrolled<1>(rows, [&](SixteenTokens<1>& tokens) {
#pragma unroll
      for (float& value : tokens.values[0]) value *= scale;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const std::uint32_t two_ranks = arch::transpose_8x8(tokens.packed<Type>(0, i / 2, i % 2));
        const int offset = tokens.first_row + i / 2 * 8;
        if (low <= offset && offset < high) to[offset * (kChunkRanks / 2) + i % 2 * 4] = two_ranks;
      }
    });
  }

  __device__ __forceinline__ void finish_gemm(const Accumulators<Shape>& acc, const Work& work, int rows) {
    if constexpr (Shape::kTransposed) {
      if (params_.activation_gradient.kept.rows != nullptr) {
        return GradientWriter<Shape, Type>(buffers_, params_, work, warp_).write(acc, rows);
      }
    }
    const GemmParams& gemm = work.gemm(params_);
    write_results(acc, gemm, work, rows);
    if (!Shape::kTransposed && work.phase == kUpPhase && params_.kept[work.set].rows != nullptr) {
      keep_preactivations(acc, gemm, work, rows);
    }
  }

 private:
  using Tokens = SixteenTokens<Shape::kMTiles>;

  __device__ __forceinline__ void write_results(const Accumulators<Shape>& acc, const GemmParams& gemm,
                                                const Work& work, int rows) {
    const bool bare = gemm.form == Output::kRows && gemm.scale_of_row == nullptr && !gemm.bias[0] && !gemm.bias[1];
    // Most layers take one of the first two branches, which are short enough to unroll.
    if (Shape::kTransposed || (bare && work.phase == kDownPhase)) {
      RowWriter<Shape, Type, false> writer(buffers_, gemm, work, warp_);
      acc.unrolled(rows, [&](Tokens& tokens) { writer.write(tokens); });
    } else if (bare && gemm.paired && is_plain_silu(params_.activation)) {
      RowWriter<Shape, Type, true, true> writer(buffers_, gemm, work, warp_);
      acc.unrolled(rows, [&, swapped = gemm.gate_is_second](Tokens& tokens) {
        tokens.for_each([&](int /*m_tile*/, int /*row*/, float& first, float& second) {
          first = plain_swiglu(swapped ? second : first, swapped ? first : second);
        });
        writer.write(tokens);
      });
    } else if (gemm.paired) {
      finish_any<true>(acc, gemm, work, rows);
    } else {
      finish_any<false>(acc, gemm, work, rows);
    }
  }

  template <bool Paired>
  __device__ __forceinline__ void finish_any(const Accumulators<Shape>& acc, const GemmParams& gemm, const Work& work,
                                             int rows) {
    RowWriter<Shape, Type, Paired, true> writer(buffers_, gemm, work, warp_);
    with_scale_and_bias(acc, gemm, work, rows, Paired, [&](Tokens& tokens) {
      if (gemm.form == Output::kRaw) return store_raw(tokens, gemm, work);
      if (work.phase == kUpPhase) activate<Paired>(tokens, gemm.gate_is_second);
      writer.write(tokens);
    });
  }

  /// A pass of its own, so that the results come from the very same code with it as without.
  __device__ __forceinline__ void keep_preactivations(const Accumulators<Shape>& acc, const GemmParams& gemm,
                                                      const Work& work, int rows) {
    PreactivationWriter<Shape, Type> writer(buffers_, params_, work, warp_);
    with_scale_and_bias(acc, gemm, work, rows, gemm.paired, [&](Tokens& tokens) { writer.write(tokens); });
  }

  /// Visits a copy of each sixteen tokens, to which it has applied the rows' scales and the bias.
  template <class Visit>
  __device__ __forceinline__ void with_scale_and_bias(const Accumulators<Shape>& acc, const GemmParams& gemm,
                                                      const Work& work, int rows, bool paired, Visit visit) const {
    float biases[Shape::kMTiles][2];
#pragma unroll
    for (int i = 0; i < 2 * Shape::kMTiles; ++i) {
      const Strided& bias = gemm.bias[paired ? i % 2 : 0];
      const int feature = Accumulators<Shape>::feature_of(gemm, work.first_warpgroup, warp_, i / 2, i % 2);
      biases[i / 2][i % 2] = bias && feature < gemm.features ? bias.value(work.expert, feature) : 0;
    }
    acc.rolled(rows, [&](Tokens& tokens) {
      const float* scales = gemm.scale_of_row;
      tokens.for_each([&](int m_tile, int row, float& first, float& second) {
        const float scale = scales != nullptr ? scales[work.first_row + min(row, rows - 1)] : 1;
        first = fmaf(first, scale, biases[m_tile][0]);
        second = fmaf(second, scale, biases[m_tile][1]);
      });
      visit(tokens);
    });
  }

  /// A paired GEMM's result is left in the first half.
  template <bool Paired>
  __device__ __forceinline__ void activate(Tokens& tokens, bool gate_is_second) const {
    with_function(params_.activation, [&](auto function) {
      tokens.for_each([&](int /*m_tile*/, int /*row*/, float& first, float& second) {
        if constexpr (Paired) {
          first =
              function(gate_is_second ? second : first) * clamp_up(params_.activation, gate_is_second ? first : second);
        } else {
          first = function(first);
          second = function(second);
        }
      });
    });
  }

  __device__ __forceinline__ void store_raw(Tokens& tokens, const GemmParams& gemm, const Work& work) const {
    const int features = gemm.features;
    tokens.for_each([&](int m_tile, int row, float& first, float& second) {
      if (row >= work.rows) return;
      const int pair = params_.sets[work.set].pair_of_row[work.first_row + row];
      float* to = static_cast<float*>(gemm.output) + pair * gemm.output_pitch;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int feature = Accumulators<Shape>::feature_of(gemm, work.first_warpgroup, warp_, m_tile, half);
        const bool is_up = gemm.paired && (half == 1) != gemm.gate_is_second;
        if (feature < features) to[(is_up ? features : 0) + feature] = half == 0 ? first : second;
      }
    });
  }

  const ExpertsParams& params_;
  EpilogueBufferTurns<Shape> buffers_;
  const int warp_;
};

}  // namespace moiety::cuda
