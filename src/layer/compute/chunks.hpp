// Cutting a batch into chunks that fit a workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arena.hpp"
#include "core/expanded_ids.hpp"

namespace moiety {

/// Consecutive tokens of a batch.
struct Chunk {
  std::int64_t first = 0;
  std::int64_t tokens = 0;

  /// Its rows of a tensor that has one for each token. A tensor that is not given stays so.
  TensorView of(const TensorView& view) const { return view.defined() ? view.slice(0, first, tokens) : view; }
};

inline Workspace after(Workspace workspace, std::size_t bytes) {
  return {static_cast<std::byte*>(workspace.data) + bytes, workspace.bytes - bytes};
}

/// A contiguous tensor in the arena.
inline TensorView take_view(Arena& arena, DType dtype, Device device, std::initializer_list<std::int64_t> shape) {
  TensorView view = TensorView::contiguous(nullptr, dtype, device, shape);
  view.data = arena.take<std::byte>(view.elements() * size_of(dtype));
  return view;
}

/// Cuts the tokens into the fewest chunks of about equal length for which `bytes_for(length)` fits in `room`, and
/// returns that length. `bytes_for` must not fall as the length grows.
template <class BytesFor>
std::int64_t chunk_length(std::int64_t tokens, std::size_t room, BytesFor bytes_for) {
  std::int64_t fits = 1;
  for (std::int64_t too_long = tokens + 1; too_long - fits > 1;) {
    const std::int64_t middle = (fits + too_long) / 2;
    (bytes_for(middle) <= room ? fits : too_long) = middle;
  }
  return ceil_div(tokens, ceil_div(tokens, fits));
}

/// Room for the lists of an `ExpandedIds` of so many tokens, with or without slabs.
ExpandedIds take_expanded_ids(Arena& arena, std::int64_t tokens, int top_k, std::int64_t hidden, bool slabs);

/// The chunk as a batch of its own. Slabs and requests cannot be sliced, so for those the result points into the lists
/// of `expanded`, and the caller must then run `expand_ids` to fill them. A list that is not needed is null afterwards.
Batch chunk_of(const Batch& batch, Chunk chunk, std::int64_t experts, ExpandedIds& expanded);

}  // namespace moiety
