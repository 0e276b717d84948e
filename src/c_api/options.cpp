#include "c_api/options.hpp"

#include "c_api/callbacks.hpp"
#include "c_api/convert.hpp"
#include "c_api/growable.hpp"
#include "c_api/parallel.hpp"

namespace moiety::c_api {
namespace {

std::optional<Shard> shard_of(moiety_shard shard) {
  if (shard.index == 0 && shard.count == 0) return std::nullopt;
  return Shard{shard.index, shard.count};
}

}  // namespace

LoadOptions from_c(const moiety_options* given) {
  LoadOptions options;
  if (given == nullptr) return options;
  const moiety_options c = read_struct(given, "options", moiety_options_init);
  if (c.backend != nullptr) options.backend = c.backend;
  options.threads = c.threads;
  options.max_adapters = c.max_adapters;
  options.max_rank = c.max_rank;
  options.adapters_as_hooks = c.adapters_as_hooks != 0;
  options.hooks = {to_hook(c.after_gate_up, c.hook_user, "after_gate_up"),
                   to_hook(c.after_down, c.hook_user, "after_down")};
  if (c.local_expert_count > 0) {
    const std::int32_t* experts = required(c.local_experts, "local_experts");
    options.local_experts.assign(experts, experts + c.local_expert_count);
  }
  options.shard = shard_of(c.shard).value_or(Shard());
  options.shared_shard = shard_of(c.shared_shard);
  if (c.device.kind != MOIETY_DEFAULT) options.device = from_c(c.device);
  options.dtype = to_optional_enum(c.dtype, "dtype", DType::kBF16);
  options.no_combine = c.no_combine != 0;
  if (c.quantize != MOIETY_WEIGHTS_PLAIN)
    options.quantize = {to_enum<WeightFormat>(c.quantize, "quantize"), c.group_size};
  options.fp8_activations = c.fp8_activations != 0;
  options.parallel = from_c(c.parallel);
  options.max_sms = c.max_sms;
  options.max_workspace_bytes = c.max_workspace_bytes;
  return options;
}

}  // namespace moiety::c_api

void moiety_options_init(moiety_options* options, size_t struct_size) {
  const moiety::Options defaults;
  moiety::c_api::write_struct(options, struct_size,
                              {.max_adapters = defaults.max_adapters,
                               .max_rank = defaults.max_rank,
                               .device = {MOIETY_DEFAULT, 0},
                               .dtype = MOIETY_DEFAULT,
                               .group_size = static_cast<std::int32_t>(moiety::QuantizeOptions().group_size)});
}
