// A pool's tables made by hand, for testing a kernel without a layer around it.
#pragma once

#include <cmath>
#include <vector>

#include "core/adapter_table.hpp"
#include "support/slot_tables.hpp"
#include "support/tensors.hpp"

namespace moiety::test {

/// Rows are padded to 16 bytes with NaN, which shows if a kernel reads past them. A rank of 0 gives no factors.
inline Lora padded_lora(Tensors& tensors, DType dtype, std::int64_t experts, std::int64_t out, std::int64_t rank,
                        std::int64_t in) {
  if (rank == 0) return {};
  const auto factor = [&](std::int64_t rows, std::int64_t columns) {
    const TensorView view = tensors.dirty(dtype, {experts, rows, round_up(columns, 8)}).slice(2, 0, columns);
    copy(view, tensors.random(dtype, shape_of(view), 1 / std::sqrt(static_cast<float>(columns))));
    return view;
  };
  return {factor(rank, in), factor(out, rank), 0.75F};
}

inline const Factors* table_on(Tensors& tensors, Device device, const std::vector<Lora>& slots) {
  std::vector<Factors> entries;
  for (const Lora& lora : slots) {
    const auto expert_stride = [](const TensorView& view) { return view.shape[0] == 1 ? 0 : view.strides[0]; };
    entries.push_back({.a = tensors.to(device, lora.a).data,
                       .b = tensors.to(device, lora.b).data,
                       .a_expert_stride = expert_stride(lora.a),
                       .b_expert_stride = expert_stride(lora.b),
                       .a_row_stride = static_cast<std::int32_t>(lora.a.strides[1]),
                       .b_row_stride = static_cast<std::int32_t>(lora.b.strides[1]),
                       .rank = static_cast<std::int32_t>(lora.a.shape[1]),
                       .scale = lora.scale});
  }
  const auto bytes = static_cast<std::int64_t>(entries.size() * sizeof(Factors));
  const TensorView table = TensorView::contiguous(entries.data(), DType::kU8, {}, {bytes});
  return static_cast<const Factors*>(tensors.clone(table, DType::kU8, device).data);
}

/// Over `slots` slots that are all occupied.
inline SlotLookup lookup_on(Tensors& tensors, Device device, const AdapterChoice& choice, std::int64_t tokens,
                            int slots) {
  const SlotTables tables(slots);
  const TensorView bytes = TensorView::contiguous(tables.words.data(), DType::kU8, {}, {tables.on_host().bytes()});
  return {tensors.to(device, choice), tokens, tables.at(tensors.clone(bytes, DType::kU8, device).data)};
}

}  // namespace moiety::test
