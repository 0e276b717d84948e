#include "c_api/convert.hpp"

#include <algorithm>

#include "c_api/growable.hpp"

namespace moiety::c_api {
namespace {

static_assert(MOIETY_MAX_DIMS == TensorView::kMaxDims);
static_assert(MOIETY_F8_E8M0 == static_cast<int>(DType::kF8E8M0));
static_assert(MOIETY_WEIGHTS_FP4 == static_cast<int>(WeightFormat::kFp4));
static_assert(MOIETY_ACTIVATION_RELU2 == static_cast<int>(ActivationKind::kRelu2));
static_assert(MOIETY_SCORING_SQRT_SOFTPLUS == static_cast<int>(Scoring::kSqrtSoftplus));

void pair_numbers(const moiety_quantization& c, Quantization& form) {
  form = {to_enum<WeightFormat>(c.format, "quantization.format"), to_enum(c.dtype, "quantization.dtype", DType::kBF16),
          c.in, c.group_size, c.block_rows == 0 ? 1 : c.block_rows};
}

void pair_numbers(moiety_quantization& c, const Quantization& form) {
  if (form.format == WeightFormat::kPlain) return;
  c = {static_cast<std::int32_t>(form.format), static_cast<std::int32_t>(form.dtype), form.in, form.group_size,
       form.block_rows};
}

// Each of these pairs the tensors of a C struct with the views of a C++ one, for both directions.

void pair_projection(auto& c, auto& projection, const char* name, auto pair) {
  check_reserved(c, name);
  pair(c.weight, projection.weight, name);
  pair(c.bias, projection.bias, name);
  pair_numbers(c.quantization, projection.quantization);
  pair(c.quantization.scales, projection.quantization.scales, name);
  pair(c.quantization.zeros, projection.quantization.zeros, name);
  pair(c.quantization.group_index, projection.quantization.group_index, name);
  pair(c.quantization.global_scale, projection.quantization.global_scale, name);
}

void pair_weights(auto& c, auto& weights, auto pair) {
  const auto projection = [&](auto& c_side, auto& side, const char* name) {
    pair_projection(c_side, side, name, pair);
  };
  projection(c.routed.gate, weights.routed.gate, "routed.gate");
  projection(c.routed.up, weights.routed.up, "routed.up");
  projection(c.routed.down, weights.routed.down, "routed.down");
  projection(c.shared.gate, weights.shared.gate, "shared.gate");
  projection(c.shared.up, weights.shared.up, "shared.up");
  projection(c.shared.down, weights.shared.down, "shared.down");
  projection(c.latent_in, weights.latent_in, "latent_in");
  projection(c.latent_out, weights.latent_out, "latent_out");
  pair(c.router, weights.router.weight, "router");
  pair(c.router_bias, weights.router.bias, "router_bias");
  pair(c.selection_bias, weights.router.selection_bias, "selection_bias");
  pair(c.shared_gate, weights.router.shared_gate, "shared_gate");
  pair(c.expert_scale, weights.router.expert_scale, "expert_scale");
}

void pair_common(auto& c, auto& batch, auto& routing, auto pair) {
  pair(c.input, batch.input, "input");
  pair(c.output, batch.output, "output");
  pair(c.adapter_ids, batch.adapters.ids, "adapter_ids");
  pair(c.seg_indptr, batch.adapters.seg_indptr, "seg_indptr");
  pair(c.req_to_lora, batch.adapters.req_to_lora, "req_to_lora");
  pair(c.adapter_enabled, batch.adapters.enabled, "adapter_enabled");
  pair(c.adapter_ranks, batch.adapters.ranks, "adapter_ranks");
  pair(c.expert_ids, routing.ids, "expert_ids");
  pair(c.expert_weights, routing.weights, "expert_weights");
}

void pair_batch(auto& c, auto& batch, auto pair) {
  pair_common(c, batch, batch.routing, pair);
  pair(c.expert_map, batch.expert_map, "expert_map");
  pair(c.shared_weights, batch.shared_weights, "shared_weights");
  pair(c.input_scales, batch.input_scales, "input_scales");
  pair(c.slab_counts, batch.slab_counts, "slab_counts");
}

void read(const moiety_tensor& tensor, TensorView& view, const char* name) { view = from_c(tensor, name); }
void write(moiety_tensor& tensor, const TensorView& view, const char* /*name*/) { tensor = to_c(view); }

}  // namespace

Device from_c(moiety_device device) {
  const DeviceKind kind = to_enum<DeviceKind>(device.kind, "device.kind");
  return {kind, kind == DeviceKind::kCpu ? 0 : device.index};
}

moiety_device to_c(Device device) { return {static_cast<std::int32_t>(device.kind), device.index}; }

TensorView from_c(const moiety_tensor& tensor, const char* name) {
  if (tensor.ndim == 0 && tensor.data == nullptr) return {};
  if (tensor.ndim < 1 || tensor.ndim > MOIETY_MAX_DIMS) {
    fail(ErrorCode::kInvalidArgument, "{}: a tensor has 1 to {} axes, not {}", name, TensorView::kMaxDims, tensor.ndim);
  }
  if (tensor.dtype < 0 || tensor.dtype > MOIETY_F8_E8M0) {
    fail(ErrorCode::kInvalidArgument, "{}: there is no dtype {}", name, tensor.dtype);
  }
  TensorView view{tensor.data, static_cast<DType>(tensor.dtype), from_c(tensor.device), tensor.ndim};
  std::copy_n(tensor.shape, tensor.ndim, view.shape.begin());
  std::copy_n(tensor.strides, tensor.ndim, view.strides.begin());
  return view;
}

moiety_tensor to_c(const TensorView& view) {
  if (!view.defined()) return {};
  moiety_tensor tensor{view.data, to_c(view.device), static_cast<std::int32_t>(view.dtype), view.ndim};
  std::ranges::copy(view.shape, tensor.shape);
  std::ranges::copy(view.strides, tensor.strides);
  return tensor;
}

LayerConfig from_c(const moiety_config* given) {
  const moiety_config c = read_struct(given, "config", moiety_config_init);
  check_reserved(c, "config");
  return {
      .router = {.scoring = to_enum<Scoring>(c.scoring, "scoring"),
                 .renormalize = c.renormalize != 0,
                 .groups = c.groups,
                 .top_groups = c.top_groups,
                 .group_score = to_enum<GroupScore>(c.group_score, "group_score"),
                 .soft_cap = c.soft_cap,
                 .jitter = c.jitter},
      .experts = {.top_k = c.top_k,
                  .activation = {to_enum<ActivationKind>(c.activation, "activation"), c.alpha, c.limit, c.up_offset},
                  .weight_on_input = c.weight_on_input != 0,
                  .routed_scaling_factor = c.routed_scaling_factor,
                  .no_combine = c.no_combine != 0}};
}

moiety_config to_c(const LayerConfig& config) {
  const auto& [router, experts] = config;
  return {.struct_size = sizeof(moiety_config),
          .top_k = experts.top_k,
          .activation = static_cast<std::int32_t>(experts.activation.kind),
          .alpha = experts.activation.alpha,
          .limit = experts.activation.limit,
          .up_offset = experts.activation.up_offset,
          .weight_on_input = experts.weight_on_input,
          .routed_scaling_factor = experts.routed_scaling_factor,
          .no_combine = experts.no_combine,
          .scoring = static_cast<std::int32_t>(router.scoring),
          .renormalize = router.renormalize,
          .groups = router.groups,
          .top_groups = router.top_groups,
          .group_score = static_cast<std::int32_t>(router.group_score),
          .soft_cap = router.soft_cap,
          .jitter = router.jitter};
}

Projection from_c(const moiety_projection& given, const char* name) {
  Projection projection;
  pair_projection(given, projection, name, read);
  return projection;
}

Adapter from_c(const moiety_lora* loras, std::size_t count) {
  Adapter adapter;
  for (std::size_t i = 0; i < count; ++i) {
    const moiety_lora& lora = required(loras, "loras")[i];
    check_reserved(lora, "loras");
    const Target target = to_enum<Target>(lora.target, "target");
    if (adapter[target].defined())
      fail(ErrorCode::kInvalidArgument, "loras: the target {} is given twice", name_of(target));
    adapter[target] = {from_c(lora.a, "a"), from_c(lora.b, "b"), lora.scale};
    if (!adapter[target].defined())
      fail(ErrorCode::kInvalidArgument, "loras: the target {} has no tensors", name_of(target));
  }
  return adapter;
}

LayerWeights from_c(const moiety_weights* given) {
  const moiety_weights c = read_struct(given, "weights", moiety_weights_init);
  LayerWeights weights;
  pair_weights(c, weights, read);
  return weights;
}

moiety_weights to_c(const LayerWeights& weights) {
  moiety_weights c{sizeof(c)};
  pair_weights(c, weights, write);
  return c;
}

Batch experts_batch_from_c(const moiety_batch* given) {
  const moiety_batch c = read_struct(given, "batch", moiety_batch_init);
  if (c.router_logits.ndim != 0 || c.record_ids.ndim != 0 || c.record_weights.ndim != 0) {
    fail(ErrorCode::kInvalidArgument,
         "batch: the experts alone have no router, so no router_logits and nothing to record");
  }
  if (c.token_count_ranks != 0) fail(ErrorCode::kInvalidArgument, "batch: token_counts are for a whole layer");
  Batch batch{.expected_pairs = c.expected_pairs};
  pair_batch(c, batch, read);
  return batch;
}

LayerBatch layer_batch_from_c(const moiety_batch* given) {
  const moiety_batch c = read_struct(given, "batch", moiety_batch_init);
  if (c.expert_map.ndim != 0 || c.shared_weights.ndim != 0) {
    fail(ErrorCode::kInvalidArgument,
         "batch: expert_map and shared_weights are for the experts alone; a whole layer makes its own");
  }
  if (c.input_scales.ndim != 0) fail(ErrorCode::kInvalidArgument, "batch: input_scales are for the experts alone");
  if (c.slab_counts.ndim != 0 || c.expected_pairs != 0) {
    fail(ErrorCode::kInvalidArgument, "batch: slab_counts and expected_pairs are for the experts alone");
  }
  LayerBatch batch;
  pair_common(c, batch, batch.replay, read);
  read(c.router_logits, batch.router_logits, "router_logits");
  read(c.record_ids, batch.record.ids, "record_ids");
  read(c.record_weights, batch.record.weights, "record_weights");
  if (c.token_count_ranks > 0) batch.token_counts = {required(c.token_counts, "token_counts"), c.token_count_ranks};
  return batch;
}

std::array<TensorView, kMaxOutputs> outputs_from_c(const moiety_tensor* given, std::size_t count, const char* name) {
  check_output_count(count);
  std::array<TensorView, kMaxOutputs> outputs;
  for (std::size_t i = 0; i < count; ++i) outputs[i] = from_c(required(given, name)[i], name);
  return outputs;
}

LinearBatch linear_batch_from_c(const moiety_batch* given) {
  const Batch batch = experts_batch_from_c(given);
  for (const TensorView* view : {&batch.output, &batch.routing.ids, &batch.routing.weights, &batch.expert_map,
                                 &batch.shared_weights, &batch.input_scales, &batch.slab_counts}) {
    if (view->defined()) fail(ErrorCode::kInvalidArgument, "batch: a Linear takes only its input and its adapters");
  }
  return {.input = batch.input, .adapters = batch.adapters};
}

moiety_batch to_c(const Batch& batch) {
  moiety_batch c{sizeof(c)};
  pair_batch(c, batch, write);
  c.expected_pairs = batch.expected_pairs;
  return c;
}

}  // namespace moiety::c_api

using moiety::c_api::write_struct;

void moiety_config_init(moiety_config* config, size_t struct_size) {
  write_struct(config, struct_size, moiety::c_api::to_c(moiety::LayerConfig{}));
}
void moiety_weights_init(moiety_weights* weights, size_t struct_size) { write_struct(weights, struct_size, {}); }
void moiety_batch_init(moiety_batch* batch, size_t struct_size) { write_struct(batch, struct_size, {}); }
