// Expands a run of a batch's tokens to the plainest form: slabs as a routing, and requests as an id for each token.
#pragma once

#include <cstdint>

#include "core/lookup.hpp"
#include "core/weight_reader.hpp"

namespace moiety {

/// Whether a slab's count is one that the host would accept.
MOIETY_HOST_DEVICE inline bool fits_slab(std::int64_t count, int slab_rows) { return count >= 0 && count <= slab_rows; }

struct ExpandedIds {
  ExpertLookup experts;
  SlotLookup slots;
  WeightReader::Array slab_scales;  // [E, T / E, groups]
  std::int64_t first = 0;
  int tokens = 0;
  int top_k = 0;
  int groups = 0;
  // To fill, each contiguous; null where it is not wanted.
  std::int32_t* expert_ids = nullptr;
  float* expert_weights = nullptr;
  std::int64_t* adapter_ids = nullptr;
  float* scales = nullptr;

  /// Fills row `row` of each, and returns the `Fault` bits that it met.
  MOIETY_HOST_DEVICE std::uint32_t write(std::int64_t row) const {
    const std::int64_t token = first + row;
    const bool masked = experts.slab_counts && experts.expert_of(token, 0) == kNone;
    if (adapter_ids != nullptr) adapter_ids[row] = masked ? kNone : slots.id_or_invalid(token);
    if (!experts.slab_counts) return 0;

    const auto slab = static_cast<int>(token / experts.slab_rows);
    for (int choice = 0; choice < top_k; ++choice) {
      expert_ids[row * top_k + choice] = masked || choice > 0 ? kNone : slab;
      expert_weights[row * top_k + choice] = 1;
    }
    for (int group = 0; group < groups; ++group) {
      const std::int64_t at = slab_scales.offset(slab, token % experts.slab_rows, group);
      scales[row * groups + group] = masked ? 0 : load_scale(slab_scales.data, slab_scales.dtype, at);
    }
    return fits_slab(experts.slab_counts.index(slab), experts.slab_rows) ? 0 : std::uint32_t{kOverCapacity};
  }
};

}  // namespace moiety
