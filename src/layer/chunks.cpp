#include "layer/chunks.hpp"

#include <cmath>

namespace moiety {

Spelling take_spelling(Arena& arena, std::int64_t tokens, int top_k, std::int64_t hidden, bool slabs) {
  Spelling spelling{.top_k = top_k, .adapter_ids = arena.take<std::int64_t>(tokens)};
  if (!slabs) return spelling;
  spelling.expert_ids = arena.take<std::int32_t>(tokens * top_k);
  spelling.expert_weights = arena.take<float>(tokens * top_k);
  spelling.scales = arena.take<float>(tokens * ceil_div(hidden, kInputScaleGroup));
  return spelling;
}

Batch chunk_of(const Batch& batch, Chunk chunk, std::int64_t experts, Spelling& spelling) {
  const auto view = [&](const void* list, DType dtype, std::initializer_list<std::int64_t> shape) {
    return TensorView::contiguous(list, dtype, batch.input.device, shape);
  };
  spelling.experts = {batch, experts};
  spelling.slots = {batch.adapters, batch.input.shape[0]};
  spelling.first = chunk.first;
  spelling.tokens = static_cast<int>(chunk.tokens);

  Batch piece{.input = chunk.of(batch.input),
              .routing = {chunk.of(batch.routing.ids), chunk.of(batch.routing.weights)},
              .adapters = {.enabled = batch.adapters.enabled, .ranks = batch.adapters.ranks},
              .output = chunk.of(batch.output),
              .expert_map = batch.expert_map,
              .shared_weights = chunk.of(batch.shared_weights)};
  if (batch.slab_counts.defined()) {
    piece.routing = {view(spelling.expert_ids, DType::kI32, {chunk.tokens, spelling.top_k}),
                     view(spelling.expert_weights, DType::kF32, {chunk.tokens, spelling.top_k})};
  }
  if (spelling.slots.req_to_lora || (spelling.slots.ids && batch.slab_counts.defined())) {
    piece.adapters.ids = view(spelling.adapter_ids, DType::kI64, {chunk.tokens});
  } else {
    piece.adapters.ids = chunk.of(batch.adapters.ids);
    spelling.adapter_ids = nullptr;
  }
  if (batch.input_scales.ndim == 3) {
    spelling.slab_scales = WeightReader::Array(batch.input_scales);
    spelling.groups = static_cast<int>(batch.input_scales.shape[2]);
    piece.input_scales = view(spelling.scales, DType::kF32, {chunk.tokens, spelling.groups});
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
