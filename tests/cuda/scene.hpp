// A small layer with every part, and a batch at fixed addresses on the GPU.
#pragma once

#include "cuda/gpu.hpp"

namespace moiety::test {

inline constexpr LayerConfig kSceneConfig{.router = {.renormalize = true}, .experts = {.top_k = 2}};
inline constexpr Sizes kSceneSizes{.shared_width = 64, .shared_gate = true};

struct FixedBatch {
  FixedBatch(Tensors& tensors, const Layer& layer, std::int64_t tokens) {
    const Shape shape{tokens, layer.weights().router.weight.shape[1]};
    batch.input = tensors.to(layer.device(), tensors.random(DType::kBF16, shape));
    batch.adapters.ids = tensors.dirty(DType::kI32, {tokens}, layer.device());
    batch.output = tensors.dirty(DType::kF32, shape, layer.device());
    workspace = tensors.workspace(layer.workspace_bytes(tokens), layer.device());
  }

  void forward(const Layer& layer, Stream stream) const { layer.forward(batch, workspace, stream); }
  /// What `rig` gives for the batch's present contents, in an output and a workspace of its own.
  TensorView eager(LayerRig& rig) const {
    return rig.run({.input = batch.input, .adapters = batch.adapters, .replay = batch.replay});
  }

  LayerBatch batch;
  Workspace workspace;
  OwnStream stream;
};

}  // namespace moiety::test
