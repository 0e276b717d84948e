#include "layer/compute/chunks.hpp"

#include <cmath>

namespace moiety {

ExpandedIds take_expanded_ids(Arena& arena, std::int64_t tokens, int top_k, std::int64_t hidden, bool slabs) {
  ExpandedIds expanded{.top_k = top_k, .adapter_ids = arena.take<std::int64_t>(tokens)};
  if (!slabs) return expanded;
  expanded.expert_ids = arena.take<std::int32_t>(tokens * top_k);
  expanded.expert_weights = arena.take<float>(tokens * top_k);
  expanded.scales = arena.take<float>(tokens * ceil_div(hidden, kInputScaleGroup));
  return expanded;
}

Batch chunk_of(const Batch& batch, Chunk chunk, std::int64_t experts, ExpandedIds& expanded) {
  const auto view = [&](const void* list, DType dtype, std::initializer_list<std::int64_t> shape) {
    return TensorView::contiguous(list, dtype, batch.input.device, shape);
  };
  expanded.experts = {batch, experts};
  expanded.slots = {batch.adapters, batch.input.shape[0]};
  expanded.first = chunk.first;
  expanded.tokens = static_cast<int>(chunk.tokens);

  Batch piece{.input = chunk.of(batch.input),
              .routing = {chunk.of(batch.routing.ids), chunk.of(batch.routing.weights)},
              .adapters = {.enabled = batch.adapters.enabled, .ranks = batch.adapters.ranks},
              .output = chunk.of(batch.output),
              .expert_map = batch.expert_map,
              .shared_weights = chunk.of(batch.shared_weights)};
  if (batch.slab_counts.defined()) {
    piece.routing = {view(expanded.expert_ids, DType::kI32, {chunk.tokens, expanded.top_k}),
                     view(expanded.expert_weights, DType::kF32, {chunk.tokens, expanded.top_k})};
  }
  if (expanded.slots.req_to_lora || (expanded.slots.ids && batch.slab_counts.defined())) {
    piece.adapters.ids = view(expanded.adapter_ids, DType::kI64, {chunk.tokens});
  } else {
    piece.adapters.ids = chunk.of(batch.adapters.ids);
    expanded.adapter_ids = nullptr;
  }
  if (batch.input_scales.ndim == 3) {
    expanded.slab_scales = WeightReader::Array(batch.input_scales);
    expanded.groups = static_cast<int>(batch.input_scales.shape[2]);
    piece.input_scales = view(expanded.scales, DType::kF32, {chunk.tokens, expanded.groups});
  } else {
    piece.input_scales = chunk.of(batch.input_scales);
  }
  const double share = static_cast<double>(chunk.tokens) / static_cast<double>(batch.input.shape[0]);
  const std::int64_t pairs =
      batch.expected_pairs == 0 && batch.slab_counts.defined() ? batch.input.shape[0] : batch.expected_pairs;
  piece.expected_pairs = static_cast<std::int64_t>(std::ceil(share * static_cast<double>(pairs)));
  return piece;
}

}  // namespace moiety
