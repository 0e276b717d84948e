// Masked slabs are mostly empty. A kernel that works row by row walks only the rows in use, which the plan has listed.
#pragma once

#include <algorithm>
#include <cstdint>

namespace moiety::cuda {

struct LiveRows {
  const int* count = nullptr;  // null unless the batch is slabs
  const int* token_of_row = nullptr;

  /// How many of `rows` the grid should cover at once, if each takes `threads_each`. With slabs the host does not know
  /// how many are in use, so it launches about one wave, which loops.
  int at_once(int rows, std::int64_t threads_each) const {
    constexpr std::int64_t kAboutOneWave = 1 << 18;
    return count == nullptr ? rows : static_cast<int>(std::clamp<std::int64_t>(kAboutOneWave / threads_each, 1, rows));
  }

#ifdef __CUDACC__
  /// Calls visit(token) for every `step`-th row from `first` on. It reads the plan's list past L1, so it needs the plan
  /// to have finished, but not the previous kernel.
  template <class Visit>
  __device__ void for_each(int rows, int first, int step, Visit visit) const {
    const int end = count == nullptr ? rows : __ldcg(count);
#pragma unroll 1
    for (int row = first; row < end; row += step) visit(count == nullptr ? row : __ldcg(token_of_row + row));
  }
#endif
};

}  // namespace moiety::cuda
