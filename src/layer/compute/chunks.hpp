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

  /// Its part of a tensor that has an entry for each token, or of none.
  TensorView of(const TensorView& view) const { return view.defined() ? view.slice(0, first, tokens) : view; }
};

/// The length of the fewest equal chunks for which `bytes_for(length)`, which does not fall, is within `room`.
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

/// The chunk as a batch of its own. Where slicing does not give it, it points into the lists of `expanded`, and
/// `expanded` is set to fill them; its other lists become null.
Batch chunk_of(const Batch& batch, Chunk chunk, std::int64_t experts, ExpandedIds& expanded);

}  // namespace moiety
