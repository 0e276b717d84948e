// A producer's copies of an adapter's factors into the weight side of a stage. They use cp.async and plain strides, not
// TMA descriptors, so they can read any pool in place.
#pragma once

#include "backends/cuda/gemm/pipeline.cuh"

namespace moiety::cuda {

/// Fills a stage with a shrink's rank chunks of A. A k-tile takes only their room, so a stage may hold many k-tiles.
template <class Shape>
class ACopier {
 public:
  using Lanes = CopyLanes<Shape::kWeightWarps>;

  __device__ __forceinline__ ACopier(const GemmParams& gemm, const Work& work, const Lanes& lanes)
      : work_(work), lanes_(lanes), rank_chunks_(work.rank_chunks), k_(gemm.k) {}

  __device__ __forceinline__ void operator()(const Pipeline<Shape>& pipeline, int first_k_tile, int k_tiles) const {
    const int k_tile_pitch = rank_chunks_ * kChunkTileBytes;
#pragma unroll 1
    for (int index = 0; index < rank_chunks_; ++index) {
      const RankChunkSource& rank_chunk = work_.chunks_to_shrink[index];
      const int pitch = rank_chunk.pitch;
      const int ranks = rank_chunk.ranks - lanes_.first_row;
      const char* from = rank_chunk.matrices[0] + std::int64_t{lanes_.first_row} * pitch +
                         first_k_tile * kSmemRowBytes + lanes_.chunk * 16;
      const auto copy_k_tile = [&](int k_tile, auto copy) {
        const std::uint32_t to = pipeline.weights() + k_tile * k_tile_pitch + index * kChunkTileBytes;
#pragma unroll
        for (int row = 0; row < kChunkRanks; row += Lanes::kRowsAtOnce) {
          copy(to + lanes_.place(row), from + row * pitch + k_tile * kSmemRowBytes, row < ranks);
        }
      };
      lanes_.template copy_k_tiles<kKTilesAtOnce>(k_tiles, k_ - first_k_tile * kTileK, copy_k_tile);
    }
    pipeline.full().arrive_after_copies();
  }

 private:
  static constexpr int kKTilesAtOnce = Shape::kWeightWarps == 1 ? 4 : 1;  // a single warp is issue-bound

  const Work& work_;
  const Lanes& lanes_;
  const int rank_chunks_;
  const int k_;
};

/// Fills this thread's 16-byte chunk in every weight row of a k-tile. What lies past the matrix is written as zeros.
template <class Shape>
class WeightRowCopier {
 public:
  using Lanes = CopyLanes<Shape::kWeightWarps>;

  /// `sources` are where that chunk is in the first row of each matrix, or null for zeros.
  __device__ __forceinline__ WeightRowCopier(const char* const (&sources)[2], int pitch, const GemmParams& gemm,
                                             const Work& work, const Lanes& lanes)
      : lanes_(lanes), sixteens_(work.warpgroups * kWarpgroupSixteens), sixteen_pitch_(pitch * (gemm.paired ? 8 : 16)) {
    const bool paired = gemm.paired;
    const int shift = paired ? 3 : 4;  // from sixteen rows of the tile to features
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int row = round * Lanes::kRowsAtOnce;
      const char* matrix = paired && row >= 8 ? sources[1] : sources[0];
      const int feature =
          (work.first_warpgroup * kWarpgroupSixteens << shift) + (paired ? row % 8 : row) + lanes.first_row;
      present_[round] = matrix != nullptr ? (gemm.features - feature + (1 << shift) - 1) >> shift : 0;
      // A cp.async of no bytes still needs a valid address.
      rows_[round] =
          present_[round] > 0 ? matrix + std::int64_t{feature} * pitch : static_cast<const char*>(gemm.shrunk);
    }
  }

  /// Takes `bytes` from `offset` bytes along each row.
  __device__ __forceinline__ void copy(int offset, int bytes, std::uint32_t tile) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int present = bytes > 0 ? present_[round] : 0;
      const std::uint32_t to = tile + lanes_.place(round * Lanes::kRowsAtOnce);
      const char* from = rows_[round] + offset;
      if (bytes % 16 == 0) {
#pragma unroll 1
        for (int first = 0; first < sixteens_; first += kWarpgroupSixteens) {
          const void* warpgroup = arch::row_address(from, first, sixteen_pitch_);
          const void* row = warpgroup;
#pragma unroll
          for (int i = 0; i < kWarpgroupSixteens; ++i) {
            // Narrow tiles are bound by this warp's instructions, and wide ones by the tensor cores.
            if (i > 0)
              row = Shape::kMTiles == 1 ? arch::row_address(warpgroup, i, sixteen_pitch_)
                                        : arch::next_row(row, sixteen_pitch_);
            arch::copy16(to + (first + i) * kSixteenBytes, row, i < present - first);
          }
        }
      } else {
#pragma unroll 1
        for (int i = 0; i < sixteens_; ++i) {
          arch::copy_first(to + i * kSixteenBytes, arch::row_address(from, i, sixteen_pitch_), i < present ? bytes : 0);
        }
      }
    }
  }

 private:
  static constexpr int kRounds = 16 / Lanes::kRowsAtOnce;
  static constexpr int kWarpgroupSixteens = Shape::kWarpgroupRows / 16;
  static constexpr int kSixteenBytes = 16 * kSmemRowBytes;

  const Lanes lanes_;
  const int sixteens_;
  const std::uint32_t sixteen_pitch_;
  const char* rows_[kRounds];
  int present_[kRounds];  // how many of this thread's rows lie within the matrix
};

/// Copies a rank chunk's sixteen columns of B, which are a quarter of a k-tile.
template <class Shape, class Lanes>
__device__ __forceinline__ void copy_b_rank_chunk(const RankChunkSource& rank_chunk, const GemmParams& gemm,
                                                  const Work& work, const Lanes& lanes, std::uint32_t tile) {
  const int half = lanes.chunk % 2;
  const auto source = [&](const char* matrix) { return matrix != nullptr ? matrix + half * 16 : nullptr; };
  WeightRowCopier<Shape>({source(rank_chunk.matrices[0]), source(rank_chunk.matrices[1])}, rank_chunk.pitch, gemm, work,
                         lanes)
      .copy(0, min(max(rank_chunk.ranks - half * 8, 0), 8) * 2, tile);
}

}  // namespace moiety::cuda
