#include "layer/checks/weight_checks.hpp"

#include "core/groups.hpp"
#include "core/tensor_checks.hpp"
#include "core/text.hpp"
#include "core/weight_reader.hpp"
#include "moiety/detail/names.hpp"

namespace moiety {
namespace {

constexpr std::int64_t kMaxGroup = 1 << 24;  // inputs or rows

Holds codes_of(WeightFormat format) {
  return format == WeightFormat::kPlain ? Holds::kFloats : format == WeightFormat::kFp8 ? Holds::kE4M3 : Holds::kU8;
}

void check_order(std::string_view owner, std::string_view part, const Projection& projection) {
  const Quantization& form = projection.quantization;
  // A loaded layer frees the group index once its back end has repacked the weights.
  if (!projection.quantized() || !form.group_index.defined() || form.group_index.data == nullptr) return;
  for (std::int64_t expert = 0; expert < projection.experts(); ++expert) {
    if (const auto reason = why_not_an_order(form.group_index.select(0, expert), form.group_size)) {
      fail(ErrorCode::kInvalidArgument, "{}: for expert {}, {}", Name(owner, part, "group_index").joined(), expert,
           *reason);
    }
  }
}

void check_quantization(std::string_view owner, std::string_view part, const Projection& projection) {
  const Quantization& form = projection.quantization;
  const auto name = [&](std::string_view field) { return Name(owner, part, field); };
  check_range(name("group_size"), form.group_size, 1, kMaxGroup);
  check_range(name("block_rows"), form.block_rows, 1, kMaxGroup);
  if (!is_valid_group_size(form.group_size, form.in)) {
    fail(ErrorCode::kUnsupported, "{}: expected a multiple of 16, or all {} inputs, got {}",
         name("group_size").joined(), form.in, form.group_size);
  }
  if (!is_integer(form.format) && (form.zeros.defined() || form.group_index.defined())) {
    fail(ErrorCode::kUnsupported, "{}: only int4 and int8 weights can have it, and these are {}",
         name(form.zeros.defined() ? "zeros" : "group_index").joined(), name_of(form.format));
  }
  const Device device = projection.weight.device;
  const std::int64_t experts = projection.experts();
  const std::int64_t groups = ceil_div(form.in, form.group_size);
  check_tensor(name("scales"), form.scales, Holds::kScales, device,
               {experts, ceil_div(projection.out(), form.block_rows), groups});
  check_optional(name("zeros"), form.zeros, Holds::kU8, device, {experts, projection.out(), groups});
  check_optional(name("group_index"), form.group_index, Holds::kI32, device, {experts, form.in});
  check_optional(name("global_scale"), form.global_scale, Holds::kF32, device, {experts});
  check_order(owner, part, projection);
}

}  // namespace

void check_outline(std::string_view owner, std::string_view part, const Projection& projection, std::int64_t experts,
                   std::int64_t out) {
  const Quantization& form = projection.quantization;
  check_range({owner, part, "format"}, static_cast<int>(form.format), 0, static_cast<int>(detail::kLast<WeightFormat>));
  check_shape({owner, part, "weight"}, projection.weight, codes_of(form.format), {experts, out, kAnySize});
  if (!is_float(projection.dtype())) {
    fail(ErrorCode::kInvalidArgument, "{}: expected f32, f16 or bf16, got {}", Name(owner, part, "dtype").joined(),
         name_of(projection.dtype()));
  }
  if (!projection.quantized() && form.scales.defined()) {
    fail(ErrorCode::kInvalidArgument, "{}: plain weights have none; give the format of quantised ones",
         Name(owner, part, "scales").joined());
  }
}

void check_projection(std::string_view owner, std::string_view part, const Projection& projection,
                      const Projection& model, std::int64_t experts, std::int64_t out, std::int64_t in) {
  const Name name(owner, part, "weight");
  const WeightFormat format = projection.quantization.format;
  const Device device = model.weight.device;
  if (projection.quantized()) {
    check_outline(owner, part, projection, experts, out);
    check_range({owner, part, "in"}, projection.in(), in, in);
  }
  check_tensor(name, projection.weight, codes_of(format), device, {experts, out, stored_columns(format, in)});
  check_outline(owner, part, projection, experts, out);
  if (projection.dtype() != model.dtype()) {
    fail(ErrorCode::kInvalidArgument, "{}: it is {}{}, but routed.down.weight is {}{}", name.joined(),
         projection.quantized() ? "for " : "", name_of(projection.dtype()), model.quantized() ? "for " : "",
         name_of(model.dtype()));
  }
  check_optional({owner, part, "bias"}, projection.bias, Holds::kFloats, device, {experts, out});
  if (projection.quantized()) check_quantization(owner, part, projection);
}

void check_orders(std::string_view owner, const ExpertWeights& weights, Stream stream) {
  const auto has_order = [](const Projection& projection) {
    return projection.quantization.group_index.data != nullptr;
  };
  if (!has_order(weights.gate) && !has_order(weights.up) && !has_order(weights.down)) return;
  synchronize(weights.down.weight.device, stream);
  check_order(owner, "gate", weights.gate);
  check_order(owner, "up", weights.up);
  check_order(owner, "down", weights.down);
}

}  // namespace moiety
