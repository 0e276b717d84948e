// A producer's copies for a backward pass, whose weights are transposed: W^T for the base GEMM, B^T for a shrink and
// A^T for an expand. All are read as they lie. An m-tile of a k-tile then has a row for each of 64 inputs, with 64
// features along it, and the MMA transposes that.
#pragma once

#include "backends/cuda/gemm/pipeline.cuh"

namespace moiety::cuda {

inline constexpr int kMTileBytes = kTileK * kSmemRowBytes;

/// Which matrix a k-tile lies in, and its first row there.
struct RowsOfKTile {
  int matrix;
  int first;

  __device__ __forceinline__ RowsOfKTile(const TransposedRows& rows, int k_tile)
      : matrix(k_tile * kTileK >= rows.second_k), first(k_tile * kTileK - matrix * rows.second_k) {}
};

template <class Shape>
class TransposedCopier {
 public:
  using Lanes = CopyLanes<Shape::kWeightWarps>;

  __device__ __forceinline__ TransposedCopier(const ExpertsParams& params, const Work& work, const Lanes& lanes)
      : transposed_(params.transposed), gemm_(work.gemm(params)), work_(work), lanes_(lanes) {}

  /// One k-tile of the base weights.
  __device__ __forceinline__ void copy_weights(int k_tile, std::uint32_t to) const {
    const RowsOfKTile rows(transposed_, k_tile);
    const WeightRows& weights = gemm_.weights;
    const char* matrix = weights.matrices[rows.matrix];
    const std::int64_t offset =
        (work_.expert - transposed_.first_expert) * weights.expert_pitch + std::int64_t{rows.first} * weights.row_pitch;
    copy_features<kTileK>(matrix + offset, weights.row_pitch, matrix != nullptr ? transposed_.rows - rows.first : 0,
                          to);
  }

  /// One k-tile of a shrink's rank chunks of B. Four of them lie side by side in an m-tile.
  __device__ __forceinline__ void copy_b(int k_tile, std::uint32_t to) const {
    const RowsOfKTile rows(transposed_, k_tile);
    const int half = lanes_.chunk % 2;
#pragma unroll 1
    for (int index = lanes_.chunk / 2; index < work_.rank_chunks; index += kRankChunksPerKTile, to += kMTileBytes) {
      const RankChunkSource& rank_chunk = work_.chunks_to_shrink[index];
      const char* matrix = rank_chunk.matrices[rows.matrix];
      copy_column<kTileK>(matrix + std::int64_t{rows.first} * rank_chunk.pitch + half * 16, rank_chunk.pitch,
                          matrix != nullptr ? transposed_.rows - rows.first : 0,
                          min(max(rank_chunk.ranks - half * 8, 0), 8) * 2, to);
    }
  }

  /// One k-tile of an expand: four rank chunks of A, one below the other.
  __device__ __forceinline__ void copy_a(const RankChunkSource* rank_chunks, std::uint32_t to) const {
#pragma unroll 1
    for (int index = 0; index < kRankChunksPerKTile; ++index) {
      const RankChunkSource& rank_chunk = rank_chunks[index];
      copy_features<kChunkRanks>(rank_chunk.matrices[0], rank_chunk.pitch, rank_chunk.ranks,
                                 to + index * kChunkTileBytes);
    }
  }

 private:
  /// Fills `Rows` rows of each m-tile with the work's features, from a matrix that has `rows` left.
  template <int Rows>
  __device__ __forceinline__ void copy_features(const char* from, int pitch, int rows, std::uint32_t to) const {
    const int first = work_.first_warpgroup * Shape::kWarpgroupRows;
    const int end = first + work_.warpgroups * Shape::kWarpgroupRows;
#pragma unroll 1
    for (int feature = first; feature < end; feature += 64, to += kMTileBytes) {
      copy_column<Rows>(from + feature * 2 + lanes_.chunk * 16, pitch, rows, lanes_.bytes_of(gemm_.features - feature),
                        to);
    }
  }

  /// Fills this thread's 16-byte chunk in `Rows` rows. What lies past `rows` or past `bytes` is written as zeros.
  template <int Rows>
  __device__ __forceinline__ void copy_column(const char* from, int pitch, int rows, int bytes,
                                              std::uint32_t to) const {
    const void* row = from + lanes_.first_row * pitch;
    const std::uint32_t step = pitch * Lanes::kRowsAtOnce;
    if (rows >= Rows && bytes == 16) {
#pragma unroll
      for (int first = 0; first < Rows; first += Lanes::kRowsAtOnce, row = arch::next_row(row, step)) {
        arch::copy16(to + lanes_.place(first), row);
      }
    } else {
#pragma unroll 2
      for (int first = 0; first < Rows; first += Lanes::kRowsAtOnce, row = arch::next_row(row, step)) {
        // A cp.async of no bytes still needs a valid address.
        const bool present = first + lanes_.first_row < rows && bytes > 0;
        arch::copy_first(to + lanes_.place(first), present ? row : gemm_.shrunk, present ? bytes : 0);
      }
    }
  }

  const TransposedRows& transposed_;
  const GemmParams& gemm_;
  const Work& work_;
  const Lanes lanes_;
};

}  // namespace moiety::cuda
