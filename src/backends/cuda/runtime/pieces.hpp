// Strided transfers, cut into the form that the copy and scan kernels walk.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "core/transfer.hpp"

namespace moiety::cuda {

/// Visits slices of the leading axes that cover the transfer, each of at most `max_elements`.
void for_each_chunk(const Transfer& transfer, std::int64_t max_elements,
                    const std::function<void(const Transfer&)>& visit);

/// A thread handles one run: up to so many elements along the destination's fastest axis.
inline constexpr int kRunLength = 8;
inline constexpr int kRunsPerBlock = 256;

constexpr std::int64_t run_alignment(std::int64_t element_bytes) { return element_bytes == 1 ? kRunLength : 16; }

/// Runs of one length. Consecutive threads go along the first axis.
struct Piece {
  static constexpr int kMaxAxes = TensorView::kMaxDims + 1;

  struct Side {
    void* data;
    std::int64_t step;  // within a run
    DType dtype;
    bool packed;  // every run is whole, contiguous and aligned
  };
  struct Axis {
    std::int64_t size;
    std::int64_t to_stride;
    std::int64_t from_stride;
  };

  Side to;
  Side from;
  Axis axes[kMaxAxes];
  std::int64_t runs;
  int axis_count;
  int run_length;
  std::size_t transfer;  // the position of the one it was cut from
};

/// The work of one launch. It has room for every factor of an adapter, and fits a kernel's parameters.
struct PieceBatch {
  static constexpr int kMaxPieces = 20;

  unsigned block_ends[kMaxPieces];
  Piece pieces[kMaxPieces];
  int count;

  unsigned blocks() const { return count == 0 ? 0 : block_ends[count - 1]; }
};

void for_each_batch(std::span<const Transfer> transfers, const std::function<void(const PieceBatch&)>& visit);

}  // namespace moiety::cuda
