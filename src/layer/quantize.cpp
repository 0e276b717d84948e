#include "moiety/quantize.hpp"

#include "core/tensor_checks.hpp"
#include "core/text.hpp"
#include "core/threads.hpp"
#include "formats/model/quantized/rounding.hpp"

namespace moiety {

QuantizedProjection quantize(const TensorView& weight, const QuantizeOptions& options, Stream stream) {
  formats::check_quantize_options(options);
  check_tensor("weight", weight, Holds::kFloats, weight.device, {kAnySize, kAnySize, kAnySize});
  if (weight.elements() == 0) fail(ErrorCode::kInvalidArgument, "weight: its shape {} is empty", shape_text(weight));
  synchronize(weight.device, stream);

  std::vector<formats::StoredView> experts;
  experts.reserve(weight.shape[0]);
  for (std::int64_t expert = 0; expert < weight.shape[0]; ++expert) experts.push_back(weight.select(0, expert));
  std::vector<Tensor> storage;
  const formats::Window all{formats::Selection::all(weight.shape[1]), formats::Selection::all(weight.shape[2])};
  const Projection projection = formats::round_to_nearest(
      "weight", experts, all, options, {weight.device, weight.dtype, cpu::usable_threads(), storage});
  return {projection, storage[0], storage[1], projection.quantization.zeros.defined() ? storage[2] : Tensor()};
}

}  // namespace moiety
