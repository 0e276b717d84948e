#include "backends/cuda/runtime/pieces.hpp"

#include <algorithm>
#include <array>

#include "core/numeric.hpp"

namespace moiety::cuda {
namespace {

using Axis = Piece::Axis;

Piece::Side side_of(const TensorView& view, const Piece& piece, std::int64_t Axis::*stride) {
  const std::int64_t bytes = size_of(view.dtype);
  const std::int64_t step = view.strides[view.ndim - 1];
  const auto aligned = [&](const Axis& axis) { return axis.*stride * bytes % run_alignment(bytes) == 0; };
  const bool packed = step == 1 && piece.run_length == kRunLength &&
                      reinterpret_cast<std::uintptr_t>(view.data) % run_alignment(bytes) == 0 &&
                      std::all_of(piece.axes, piece.axes + piece.axis_count, aligned);
  return {view.data, step, view.dtype, packed};
}

// The last axis of `part` holds whole runs of `run_length`.
Piece piece_of(const Transfer& part, int run_length) {
  const auto& [to, from] = part;
  const int last = to.ndim - 1;
  Piece piece{};
  piece.runs = to.elements() / run_length;
  piece.run_length = run_length;
  const auto add = [&](int axis, std::int64_t size, std::int64_t step) {
    if (size > 1) piece.axes[piece.axis_count++] = {size, step * to.strides[axis], step * from.strides[axis]};
  };

  const int source_fastest = fastest_axis(from);
  const std::int64_t runs_per_row = to.shape[last] / run_length;
  if (source_fastest == last) {
    add(last, runs_per_row, run_length);
  } else {
    // A transposition. Two threads write a whole sector, and each load of a warp reads whole sectors.
    const std::int64_t pair = runs_per_row % 2 == 0 ? 2 : 1;
    add(last, pair, run_length);
    add(source_fastest, to.shape[source_fastest], 1);
    add(last, runs_per_row / pair, pair * run_length);
  }
  for (int axis = last - 1; axis >= 0; --axis) {
    if (axis != source_fastest) add(axis, to.shape[axis], 1);
  }
  piece.to = side_of(to, piece, &Axis::to_stride);
  piece.from = side_of(from, piece, &Axis::from_stride);
  return piece;
}

Transfer sliced(const Transfer& transfer, int axis, std::int64_t begin, std::int64_t count) {
  return {transfer.to.slice(axis, begin, count), transfer.from.slice(axis, begin, count)};
}

}  // namespace

void for_each_chunk(const Transfer& transfer, std::int64_t max_elements,
                    const std::function<void(const Transfer&)>& visit) {
  const TensorView& to = transfer.to;
  if (to.elements() <= max_elements) return visit(transfer);
  int axis = 0;
  while (to.shape[axis] == 1) ++axis;
  std::int64_t step = std::max<std::int64_t>(max_elements / (to.elements() / to.shape[axis]), 1);
  if (step > 2 * kRunLength) step -= step % (2 * kRunLength);  // keeps every chunk as aligned as the first
  for (std::int64_t begin = 0; begin < to.shape[axis]; begin += step) {
    for_each_chunk(sliced(transfer, axis, begin, std::min(step, to.shape[axis] - begin)), max_elements, visit);
  }
}

void for_each_batch(std::span<const Transfer> transfers, const std::function<void(const PieceBatch&)>& visit) {
  PieceBatch batch{};
  const auto add = [&](Piece piece, std::size_t transfer) {
    if (batch.count == PieceBatch::kMaxPieces) {
      visit(batch);
      batch.count = 0;
    }
    piece.transfer = transfer;
    batch.pieces[batch.count] = piece;
    batch.block_ends[batch.count] = batch.blocks() + static_cast<unsigned>(ceil_div(piece.runs, kRunsPerBlock));
    ++batch.count;
  };
  for (std::size_t index = 0; index < transfers.size(); ++index) {
    if (transfers[index].to.elements() == 0) continue;
    const Transfer transfer = simplified(transfers[index], &Transfer::to);
    const int last = transfer.to.ndim - 1;
    const int tail = static_cast<int>(transfer.to.shape[last] % kRunLength);
    const std::int64_t body = transfer.to.shape[last] - tail;
    if (body > 0) add(piece_of(sliced(transfer, last, 0, body), kRunLength), index);
    if (tail > 0) add(piece_of(sliced(transfer, last, body, tail), tail), index);
  }
  if (batch.count > 0) visit(batch);
}

}  // namespace moiety::cuda
