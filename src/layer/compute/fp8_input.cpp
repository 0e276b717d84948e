#include "layer/compute/fp8_input.hpp"

#include "core/arena.hpp"
#include "core/tensor_checks.hpp"
#include "core/text.hpp"
#include "core/weight_reader.hpp"

namespace moiety {

void check_input_scales(const Batch& batch) {
  const TensorView& input = batch.input;
  if (input.dtype != DType::kF8E4M3) {
    if (!batch.input_scales.defined()) return;
    fail(ErrorCode::kInvalidArgument, "input_scales: only an input of f8_e4m3 has them, and it is {}",
         name_of(input.dtype));
  }
  const TensorView& scales = batch.input_scales;
  const bool by_slab = batch.slab_counts.defined() && scales.ndim == 3;
  const std::int64_t groups = scales.shape[by_slab ? 2 : 1] == 1 ? 1 : ceil_div(input.shape[1], kInputScaleGroup);
  if (by_slab) {
    const std::int64_t slabs = batch.slab_counts.shape[0];
    check_tensor("input_scales", scales, Holds::kScales, input.device, {slabs, input.shape[0] / slabs, groups});
  } else {
    check_tensor("input_scales", scales, Holds::kScales, input.device, {input.shape[0], groups});
  }
}

std::size_t widened_input_bytes(std::int64_t tokens, std::int64_t hidden) {
  return round_up(tokens * hidden * sizeof(float), Arena::kAlignment);
}

Batch with_widened_input(const Batch& batch, void* memory) {
  const std::int64_t tokens = batch.input.shape[0];
  const std::int64_t hidden = batch.input.shape[1];
  const WeightReader reader = fp8_input_reader(batch);
  auto* to = static_cast<float*>(memory);
  for (std::int64_t token = 0; token < tokens; ++token) {
    for (std::int64_t column = 0; column < hidden; ++column) *to++ = reader.value(0, token, column);
  }
  Batch widened = batch;
  widened.input = TensorView::contiguous(memory, DType::kF32, batch.input.device, {tokens, hidden});
  widened.input_scales = {};
  return widened;
}

}  // namespace moiety
