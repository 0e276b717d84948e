#include "support/rig.hpp"

#include <cstdlib>

namespace moiety::test {
namespace {

template <class AnyOptions>
AnyOptions on_backend(const std::string& backend, AnyOptions options) {
  options.backend = backend;
  return options;
}

TensorView output_for(Tensors& tensors, Device device, const ExpertsConfig& config, const TensorView& input,
                      const TensorView& given) {
  if (given.defined()) return tensors.to(device, given);
  Shape shape = shape_of(input);
  if (config.no_combine) shape.insert(shape.begin() + 1, config.top_k);
  return tensors.dirty(DType::kF32, shape, device);
}

LayerBatch inputs_on(Tensors& tensors, Device device, LayerBatch batch) {
  batch.input = tensors.to(device, batch.input);
  batch.adapters = tensors.to(device, batch.adapters);
  batch.router_logits = tensors.to(device, batch.router_logits);
  batch.replay = tensors.to(device, batch.replay);
  return batch;
}

}  // namespace

bool has_gpu() {
  // Asking for the GPU throws with the reason why there is none.
  if (const char* required = std::getenv("MOIETY_REQUIRE_GPU"); required != nullptr && *required != 0) {
    synchronize({DeviceKind::kCuda, Device::best().index});
  }
  return Device::best().kind == DeviceKind::kCuda;
}

Device device_of(const std::string& backend) { return is_gpu(backend) ? Device::best() : Device(); }

ExpertsRig::ExpertsRig(const std::string& backend, const ExpertsConfig& config, const LayerWeights& host_weights,
                       Options options)
    : config(config),
      weights(tensors.to(device_of(backend), host_weights)),
      experts(config, weights.routed, weights.shared, on_backend(backend, std::move(options))) {}

TensorView ExpertsRig::run(const Batch& batch) {
  const Device device = experts.device();
  Tensors scratch;
  const Batch moved{.input = scratch.to(device, batch.input),
                    .routing = scratch.to(device, batch.routing),
                    .adapters = scratch.to(device, batch.adapters),
                    .output = output_for(tensors, device, config, batch.input, batch.output),
                    .expert_map = scratch.to(device, batch.expert_map),
                    .shared_weights = scratch.to(device, batch.shared_weights),
                    .input_scales = scratch.to(device, batch.input_scales),
                    .slab_counts = scratch.to(device, batch.slab_counts),
                    .expected_pairs = batch.expected_pairs};
  const std::int64_t tokens = batch.input.shape[0];
  const std::size_t bytes =
      batch.slab_counts.defined() ? experts.slab_workspace_bytes(tokens) : experts.workspace_bytes(tokens);
  experts.forward(moved, scratch.workspace(bytes, device));
  synchronize(device);
  return moved.output;
}

LayerRig::LayerRig(const std::string& backend, const LayerConfig& config, const LayerWeights& host_weights,
                   LayerOptions options)
    : layer(config, tensors.to(device_of(backend), host_weights), on_backend(backend, std::move(options))) {}

TensorView LayerRig::run(const LayerBatch& batch) {
  const Device device = layer.device();
  Tensors scratch;
  LayerBatch moved = inputs_on(scratch, device, batch);
  moved.output = output_for(tensors, device, layer.config().experts, batch.input, batch.output);
  layer.forward(moved, scratch.workspace(layer.workspace_bytes(batch.input.shape[0]), device));
  synchronize(device);
  return moved.output;
}

Routing LayerRig::route(const LayerBatch& batch) {
  const Device device = layer.device();
  const Shape shape{batch.input.shape[0], layer.config().experts.top_k};
  Tensors scratch;
  LayerBatch moved = inputs_on(scratch, device, batch);
  moved.record = {tensors.dirty(DType::kI32, shape, device), tensors.dirty(DType::kF32, shape, device)};
  layer.route(moved, scratch.workspace(layer.workspace_bytes(shape[0]), device));
  synchronize(device);
  return moved.record;
}

}  // namespace moiety::test
