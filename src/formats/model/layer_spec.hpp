// Which layer of a model is loaded, and which part of it.
#pragma once

#include <span>
#include <vector>

#include "formats/formats.hpp"
#include "formats/model/model_spec.hpp"
#include "formats/model/window.hpp"

namespace moiety::formats {

/// For each expert that the layer holds, the order of its intermediate channels from which slices are cut. It is empty
/// for the stored order, which serves all but act-order checkpoints.
using ChannelOrders = std::vector<std::vector<std::int32_t>>;

struct LayerSpec {
  ModelSpec model;
  int index = 0;
  std::vector<int> local_experts;  // never empty
  Slices slices;
  ChannelOrders routed_orders;
  ChannelOrders shared_orders;
  DType dtype = DType::kF32;
  std::vector<float> router_input_scale;  // by which the router's matrix was multiplied; see FamilyRouter::input_norm

  /// The experts of `target` that the layer holds: just 0 for a target outside the routed experts.
  std::vector<int> experts_of(Target target) const {
    return Module{target}.is_routed() ? local_experts : std::vector<int>{0};
  }
  /// For each of those experts, the rows and columns of its matrix that the layer holds.
  std::vector<Window> windows_of(Target target) const;
};

/// A copy in f32 of `matrices` [n, rows, H] that are for the router's own input, made fit for the layer's.
Tensor for_layers_input(const TensorView& matrices, const LayerSpec& spec);

/// With all experts if `local_experts` is empty.
LayerSpec layer_spec(ModelSpec model, int index, std::span<const int> local_experts = {}, const Slices& slices = {});

}  // namespace moiety::formats
