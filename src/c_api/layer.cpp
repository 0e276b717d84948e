#include <utility>

#include "c_api/convert.hpp"
#include "c_api/growable.hpp"
#include "c_api/handle.hpp"
#include "c_api/options.hpp"
#include "moiety/graph.hpp"

using namespace moiety;
using namespace moiety::c_api;

namespace {

static_assert(MOIETY_FAULT_BAD_EXPERT_ID == int{kBadExpertId} && MOIETY_FAULT_BAD_ADAPTER_ID == int{kBadAdapterId});

LoadOptions create_options(const moiety_options* given) {
  LoadOptions options = from_c(given);
  if (options.device || options.dtype || options.no_combine) {
    fail(ErrorCode::kInvalidArgument,
         "options: device, dtype and no_combine are for moiety_layer_load; here the weights and the config give them");
  }
  if (options.quantize) fail(ErrorCode::kInvalidArgument, "options: quantize is for moiety_layer_load");
  return options;
}

moiety_layer* handle_of(Layer layer) {
  const LayerConfig config = layer.config();
  const LayerWeights weights = layer.weights();
  return new moiety_layer{std::move(layer), config, weights};
}

moiety_info info_of(moiety_layer* layer) {
  const AdapterPool& pool = pool_of(layer);
  const Layer* whole = std::get_if<Layer>(&layer->level);
  return on_any(layer, [&](const auto& level) {
    return moiety_info{.backend = level.backend().c_str(),
                       .device = to_c(level.device()),
                       .bytes = whole != nullptr ? whole->bytes() : level.copied_bytes(),
                       .copied_bytes = level.copied_bytes(),
                       .adapter_bytes = pool.bytes(),
                       .adapters = static_cast<std::int32_t>(pool.ids().size()),
                       .max_adapters = pool.capacity()};
  });
}

}  // namespace

void moiety_info_init(moiety_info* info, size_t struct_size) { write_struct(info, struct_size, {}); }

moiety_status moiety_layer_load(const char* folder, int32_t index, const moiety_options* options,
                                moiety_layer** layer) {
  return make_handle(layer, [&] { return handle_of(Layer::load(required(folder, "folder"), index, from_c(options))); });
}

moiety_status moiety_layer_create(const moiety_config* config, const moiety_weights* weights,
                                  const moiety_options* options, moiety_layer** layer) {
  return make_handle(layer, [&] { return handle_of(Layer(from_c(config), from_c(weights), create_options(options))); });
}

moiety_status moiety_experts_create(const moiety_config* config, const moiety_weights* weights,
                                    const moiety_options* options, moiety_layer** layer) {
  return make_handle(layer, [&] {
    const LayerConfig computed = from_c(config);
    const LayerWeights given = from_c(weights);
    const LoadOptions chosen = create_options(options);
    const auto& [router, bias, selection_bias, shared_gate, expert_scale] = given.router;
    for (const TensorView& view : {router, bias, selection_bias, shared_gate, expert_scale, given.latent_in.weight,
                                   given.latent_in.bias, given.latent_out.weight, given.latent_out.bias}) {
      if (view.defined()) fail(ErrorCode::kInvalidArgument, "weights: the experts alone take only routed and shared");
    }
    if (chosen.parallel.any()) fail(ErrorCode::kInvalidArgument, "parallel: it is for a whole layer");
    if (chosen.shard != Shard() || chosen.shared_shard) {
      fail(ErrorCode::kInvalidArgument, "shard: it is for a whole layer; give the experts alone their slices");
    }
    if (!chosen.local_experts.empty()) {
      fail(ErrorCode::kInvalidArgument, "local_experts: the experts alone take an expert_map with each batch");
    }
    return new moiety_layer{Experts(computed.experts, given.routed, given.shared, chosen), computed, given};
  });
}

void moiety_layer_destroy(moiety_layer* layer) { delete layer; }

moiety_status moiety_describe(moiety_layer* layer, moiety_info* info, moiety_config* config, moiety_weights* weights) {
  return guarded([&] {
    required(layer, "layer");
    if (info != nullptr) write_struct(info, size_of_struct(info, "info"), info_of(layer));
    if (config != nullptr) write_struct(config, size_of_struct(config, "config"), to_c(layer->config));
    if (weights != nullptr) write_struct(weights, size_of_struct(weights, "weights"), to_c(layer->weights));
  });
}

moiety_status moiety_weights_changed(moiety_layer* layer, moiety_stream stream) {
  return guarded([&] { on_any(layer, [&](auto& level) { level.weights_changed({stream}); }); });
}

moiety_status moiety_update_weights(moiety_layer* layer, const moiety_tensor* weights, const moiety_tensor* values,
                                    size_t count, moiety_stream stream) {
  return guarded([&] {
    std::vector<WeightUpdate> updates;
    for (size_t i = 0; i < count; ++i) {
      updates.push_back({from_c(required(weights, "weights")[i], "weights"),
                         from_c(required(values, "values")[i], "values"), text("values[{}]", i)});
    }
    whole_layer(layer, "whose weights are the caller's").update_weights(updates, {stream});
  });
}

moiety_status moiety_launch_graph(void* executable, moiety_stream stream) {
  return guarded([&] { launch_graph(required(executable, "executable"), {stream}); });
}

moiety_status moiety_workspace_bytes(const moiety_layer* layer, int64_t tokens, size_t* bytes) {
  return guarded([&] {
    *required(bytes, "bytes") = on_any(layer, [&](const auto& level) { return level.workspace_bytes(tokens); });
  });
}

moiety_status moiety_slab_workspace_bytes(const moiety_layer* layer, int64_t rows, size_t* bytes) {
  return guarded([&] {
    const auto* experts = std::get_if<Experts>(&required(layer, "layer")->level);
    if (experts == nullptr) fail(ErrorCode::kInvalidArgument, "layer: slabs are for the experts alone");
    *required(bytes, "bytes") = experts->slab_workspace_bytes(rows);
  });
}

moiety_status moiety_forward(moiety_layer* layer, const moiety_batch* batch, void* workspace, size_t workspace_bytes,
                             moiety_stream stream) {
  return guarded([&] {
    if (const auto* experts = std::get_if<Experts>(&required(layer, "layer")->level)) {
      experts->forward(experts_batch_from_c(batch), {workspace, workspace_bytes}, {stream});
    } else if (std::holds_alternative<Linear>(layer->level)) {
      fail(ErrorCode::kInvalidArgument, "layer: it is a Linear, which moiety_linear_forward runs");
    } else if (workspace == nullptr) {
      std::get<Layer>(layer->level).forward(layer_batch_from_c(batch), Stream{stream});
    } else {
      std::get<Layer>(layer->level).forward(layer_batch_from_c(batch), {workspace, workspace_bytes}, {stream});
    }
  });
}

moiety_status moiety_reserve(moiety_layer* layer, int64_t tokens) {
  return guarded([&] { whole_layer(layer, "which have no workspace of their own").reserve(tokens); });
}

moiety_status moiety_route(const moiety_layer* layer, const moiety_batch* batch, void* workspace,
                           size_t workspace_bytes, moiety_stream stream) {
  return guarded([&] {
    whole_layer(layer, "which have no router").route(layer_batch_from_c(batch), {workspace, workspace_bytes}, {stream});
  });
}

moiety_status moiety_take_faults(moiety_layer* layer, moiety_stream stream, uint32_t* faults) {
  return guarded([&] {
    required(faults, "faults");
    *faults = on_any(layer, [&](auto& level) { return level.take_faults({stream}); });
  });
}
