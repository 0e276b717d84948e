// How the vector kernels fetch weights before they need them. Results do not depend on it.
#pragma once

#include "backends/cpu/kernels/kernels.hpp"

namespace moiety::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs its own copy

constexpr int kTileRows = 4;
constexpr int kLongRow = 512;  // bytes

enum Cache { kSecondCache = 2, kFirstCache = 3 };

// The address may lie outside the matrix, hence integer arithmetic.
template <Cache kTo = kSecondCache>
[[gnu::always_inline]] inline void prefetch(const std::byte* from, std::int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(from) + ahead), 0, kTo);
}

// Returns `from`, and prefetches the same place in the next panel, which as a rule is this thread's next work.
[[gnu::always_inline]] inline const std::byte* prefetching_next(const Panel& panel, const std::byte* from) {
  prefetch(from, kPanelWidth * panel.row_bytes);
  return from;
}

// One run needs rows, of `length` bytes, that lie end to end.
inline bool reads_in_one_run(const Panel& panel, std::int64_t length) {
  return panel.prefers_one_run && panel.row_bytes == length;
}

// Prefetches `share` bytes of each row for each cache line that a tile reads. Passes over the same rows divide the
// work. Distances count from the tile's first row.
class TilePrefetch {
 public:
  TilePrefetch() = default;

  // Along each of the rows, which are `pitch` apart, into the second cache.
  static TilePrefetch by_rows(std::int64_t ahead, std::int64_t pitch, int share) {
    return {ahead, pitch, share, false};
  }
  // Through adjacent rows, as if they were one, into the first cache. The tile has read `done` bytes of each.
  static TilePrefetch in_one_run(std::int64_t ahead, std::int64_t done, int share) {
    return {ahead + (kTileRows - 1) * done, share, kTileRows * share, true};
  }

  [[gnu::always_inline]] void fetch(const std::byte* first_row) {
    one_run_ ? fetch_to<kFirstCache>(first_row) : fetch_to<kSecondCache>(first_row);
    ahead_ += along_;
  }
  void skip(std::int64_t bytes_of_row) { ahead_ += one_run_ ? kTileRows * bytes_of_row : bytes_of_row; }

 private:
  TilePrefetch(std::int64_t ahead, std::int64_t across, int along, bool one_run)
      : ahead_(ahead), across_(across), along_(along), one_run_(one_run) {}

  template <Cache kTo>
  [[gnu::always_inline]] void fetch_to(const std::byte* first_row) const {
#pragma GCC unroll 4
    for (int row = 0; row < kTileRows; ++row) prefetch<kTo>(first_row, ahead_ + row * across_);
  }

  std::int64_t ahead_ = 0;
  std::int64_t across_ = 0;
  int along_ = 0;
  bool one_run_ = false;
};

}  // namespace
}  // namespace moiety::cpu
