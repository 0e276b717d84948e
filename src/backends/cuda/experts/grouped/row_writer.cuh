// Tokens are columns in the accumulators and rows in global memory. A warpgroup transposes them through shared memory,
// sixteen at a time, so that it stores whole cache lines.
#pragma once

#include "backends/cuda/gemm/accumulators.cuh"
#include "backends/cuda/gemm/work.cuh"

namespace moiety::cuda {

template <class Shape>
struct EpilogueBuffers {
  static constexpr int kPitch = Shape::kWarpgroupRows * 2 + 16;  // the padding avoids bank conflicts
  alignas(16) std::uint8_t buffers[2][16 * kPitch];
};

/// A warpgroup's threads write a buffer, meet at a named barrier, and read each other's values. With two buffers in
/// turn, that one barrier also protects the reuse: a thread writes a buffer again only after the barrier of the use in
/// between, and no thread reaches that barrier before it has finished reading the first.
template <class Shape>
struct EpilogueBufferTurns {
  EpilogueBuffers<Shape>& buffers;
  int turn = 0;

  /// Returns a buffer with a row for each token. `offset` is where the warp's features begin in it, in bytes.
  template <DType Type, bool FirstHalves, class Tokens>
  __device__ __forceinline__ const std::uint8_t* transpose(Tokens& tokens, int offset, int warpgroup) {
    constexpr int kPitch = EpilogueBuffers<Shape>::kPitch;
    std::uint8_t* buffer = buffers.buffers[turn ^= 1];
#pragma unroll
    for (int m_tile = 0; m_tile < Shape::kMTiles; ++m_tile) {
      const auto packed = [&](int eight, int half) { return tokens.template packed<Type>(m_tile, eight, half); };
      const std::uint32_t first = arch::shared_address(buffer) + offset + m_tile * (FirstHalves ? 64 : 128);
      if constexpr (FirstHalves) {
        arch::store_transposed({packed(0, 0), packed(1, 0)},
                               [&](int eight, int row) { return first + (eight * 8 + row) * kPitch; });
      } else {
        arch::store_transposed({packed(0, 0), packed(0, 1), packed(1, 0), packed(1, 1)},
                               [&](int m, int row) { return first + (m / 2 * 8 + row) * kPitch + m % 2 * 16; });
      }
    }
    arch::sync_threads(1 + warpgroup, 128);
    return buffer;
  }
};

/// With `Paired` it writes the first halves only. With `Scatters` it honours `GemmParams::scatter`.
template <class Shape, DType Type, bool Paired, bool Scatters = false>
class RowWriter {
 public:
  __device__ __forceinline__ RowWriter(EpilogueBufferTurns<Shape>& buffers, const GemmParams& gemm, const Work& work,
                                       int warp)
      : buffers_(buffers), warpgroup_(warp / 4), pitch_(gemm.output_pitch) {
    const int thread = warp % 4 * kWarpSize + lane_index();
    const int row = thread / kChunks;
    const int feature = (work.first_warpgroup + warpgroup_) * kFeatures + thread % kChunks * 8;
    rows_ = feature < gemm.features && row < 16 ? work.rows - row : 0;
    to_ = static_cast<std::uint16_t*>(gemm.output) + (work.first_row + row) * pitch_ + feature;
    write_offset_ = warp % 4 * (Paired ? 16 : 32);
    if (kCanScatter && gemm.scatter.positions != nullptr && rows_ > 0) {
      const Scatter& scatter = gemm.scatter;
      positions_ = reinterpret_cast<const uint4*>(scatter.positions + std::int64_t{work.expert} * pitch_ + feature);
      scattered_pitch_ = scatter.pitch;
      scattered_ = scatter.rows + std::int64_t{work.first_row + row} * scatter.pitch;
    }
    read_offset_ = row * kPitch + thread % kChunks * 16;
  }

  __device__ __forceinline__ void write(SixteenTokens<Shape::kMTiles>& tokens) {
    const std::uint8_t* buffer = buffers_.template transpose<Type, Paired>(tokens, write_offset_, warpgroup_);
#pragma unroll
    for (int row = 0; row < 16; row += 128 / kChunks) {
      if (tokens.first_row + row < rows_) {
        const uint4 values = *reinterpret_cast<const uint4*>(buffer + read_offset_ + row * kPitch);
        *reinterpret_cast<uint4*>(to_ + (tokens.first_row + row) * pitch_) = values;
        if (kCanScatter && scattered_ != nullptr) scatter(tokens.first_row + row, values);
      }
    }
  }

 private:
  __device__ __forceinline__ void scatter(int row, const uint4& values) const {
    auto* to = reinterpret_cast<std::uint16_t*>(scattered_ + row * scattered_pitch_);
    const auto two = [&](std::uint32_t positions, std::uint32_t bits) {
      to[positions & 0xFFFF] = bits;
      to[positions >> 16] = bits >> 16;
    };
    const uint4 at = __ldg(positions_);
    two(at.x, values.x), two(at.y, values.y), two(at.z, values.z), two(at.w, values.w);
  }

  static constexpr bool kCanScatter =
      Scatters && Shape::kTakesQuantized && !Shape::kFp8Tokens && Shape::kTileRows <= kMaxScatteredRows;
  static constexpr int kFeatures = Shape::kWarpgroupRows / (Paired ? 2 : 1);
  static constexpr int kChunks = kFeatures / 8;
  static constexpr int kPitch = EpilogueBuffers<Shape>::kPitch;

  EpilogueBufferTurns<Shape>& buffers_;
  const int warpgroup_;
  const std::int64_t pitch_;
  int rows_;
  std::uint16_t* to_;
  int write_offset_;
  int read_offset_;
  std::uint8_t* scattered_ = nullptr;
  std::uint32_t scattered_pitch_;
  const uint4* positions_;
};

/// Writes both halves to `ExpertsParams::kept`, where each row has the place of its pair.
template <class Shape, DType Type>
class PreactivationWriter {
 public:
  __device__ __forceinline__ PreactivationWriter(EpilogueBufferTurns<Shape>& buffers, const ExpertsParams& params,
                                                 const Work& work, int warp)
      : buffers_(buffers), warp_(warp) {
    const GemmParams& gemm = work.gemm(params);
    const Preactivations& kept = params.kept[work.set];
    const int thread = warp % 4 * kWarpSize + lane_index();
    const int row = thread / kChunks;
    const int chunk = (work.first_warpgroup + warp / 4) * kChunks + thread % kChunks;
    const int feature = (gemm.paired ? chunk / 2 : chunk) * 8;
    const bool is_up = gemm.paired && (chunk % 2 == 1) != gemm.gate_is_second;
    rows_ = feature < gemm.features ? work.rows - row : 0;
    pairs_ = params.sets[work.set].pair_of_row + work.first_row + row;
    pitch_ = kept.pitch * (gemm.paired ? 2 : 1);
    to_ = kept.rows + (is_up ? kept.pitch : 0) + feature;
    read_offset_ = row * kPitch + thread % kChunks * 16;
#pragma unroll
    for (int i = 0; i < 16 / kRowsAtOnce; ++i) next_pairs_[i] = pair_of(i * kRowsAtOnce);
  }

  /// For each sixteen tokens in turn.
  __device__ __forceinline__ void write(SixteenTokens<Shape::kMTiles>& tokens) {
    int pairs[16 / kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < 16 / kRowsAtOnce; ++i) {
      pairs[i] = next_pairs_[i];
      next_pairs_[i] = pair_of(tokens.first_row + 16 + i * kRowsAtOnce);
    }
    const std::uint8_t* buffer = buffers_.template transpose<Type, false>(tokens, warp_ % 4 * 32, warp_ / 4);
#pragma unroll
    for (int row = 0; row < 16; row += kRowsAtOnce) {
      const int pair = pairs[row / kRowsAtOnce];
      if (pair == kNone) continue;
      arch::store_streaming(to_ + std::int64_t{pair} * pitch_,
                            *reinterpret_cast<const uint4*>(buffer + read_offset_ + row * kPitch));
    }
  }

 private:
  __device__ __forceinline__ int pair_of(int row) const { return row < rows_ ? pairs_[row] : kNone; }

  static constexpr int kChunks = Shape::kWarpgroupRows / 8;
  static constexpr int kRowsAtOnce = 128 / kChunks;
  static constexpr int kPitch = EpilogueBuffers<Shape>::kPitch;

  EpilogueBufferTurns<Shape>& buffers_;
  const int warp_;
  int pitch_;
  int rows_;
  const int* pairs_;
  int next_pairs_[16 / kRowsAtOnce];  // loaded early, to hide L2's latency
  std::uint16_t* to_;
  int read_offset_;
};

}  // namespace moiety::cuda
