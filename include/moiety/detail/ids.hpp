// Not public. The checks of ids that a layer on the CPU makes, for the Python package to make before it copies a host
// array to a GPU. There, a bad id would give NaN, and only a later call would throw.
//
// Each takes a tensor in host memory. It passes over one whose dtype or number of axes is wrong, which the call
// refuses.
#pragma once

#include <cstdint>

#include "moiety/adapter.hpp"

namespace moiety::detail {

/// `ids` has one for each token, or with `by_request` for each request.
void check_host_adapter_ids(const AdapterPool& pool, const TensorView& ids, bool by_request);
void check_host_segments(const TensorView& seg_indptr, std::int64_t tokens);
/// `routing` names the argument that they belong to. `experts` is the length of the expert map, if there is one.
void check_host_expert_ids(const char* routing, const TensorView& ids, std::int64_t experts);
void check_host_expert_map(const TensorView& map, std::int64_t local_experts);
void check_host_slab_counts(const TensorView& counts, std::int64_t slab_rows);

}  // namespace moiety::detail
