// Copying followed adapters again from the tensors that they were loaded from.
#pragma once

#include <cstdint>

#include "core/lookup.hpp"
#include "moiety/config.hpp"

namespace moiety {

/// One factor of a followed adapter: [experts, rows, columns] in the caller's memory, and its copy in the pool.
struct FollowedFactor {
  const void* source;
  void* copy;  // its rows are padded to eight elements
  std::int64_t source_strides[3];
  int experts;  // 1 if it serves every expert
  int rows;
  int columns;
  DType source_dtype;
};

/// It lies on the device, so that a captured refresh follows a replacement.
struct FollowedFactors {
  FollowedFactor factors[2 * kTargets];
  int count;
};

struct Refresh {
  static constexpr int kMostIds = 64;

  SlotDirectory pool;
  const FollowedFactors* const* followed;  // [slots]; null for an adapter that is not followed
  DType dtype;                             // of the copies
  Strided expert_ids;                      // optional, [T, k]: only these experts are copied
  Strided adapter_ids;                     // optional, [T]: each adapter only for its own tokens' experts
  int top_k;
  int count;
  int ids[kMostIds];

  /// Null for an id that is no longer loaded, or is not followed.
  MOIETY_HOST_DEVICE const FollowedFactors* find(int id) const {
    const int slot = pool.slot_of(id);
    return slot < 0 ? nullptr : followed[slot];
  }
  /// The expert of a pair whose token uses adapter `id`, or else kNone.
  MOIETY_HOST_DEVICE int expert_of(int pair, int id) const {
    if (adapter_ids && adapter_ids.index(pair / top_k) != id) return kNone;
    const std::int64_t expert = expert_ids.index(pair / top_k, pair % top_k);
    return expert >= 0 && expert < kMaxExperts ? static_cast<int>(expert) : kNone;
  }
};

/// The build links either the CUDA back end or a stand-in that throws.
void refresh_on_gpu(const Refresh& refresh, Device device, Stream stream);

}  // namespace moiety
