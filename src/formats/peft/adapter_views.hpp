// Every layout comes down to this: for each target and expert, two views of its tensors and a scale.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "formats/peft/pairing.hpp"

namespace moiety::formats {

/// Undefined where the adapter leaves the expert alone. A factor that experts share has the same view in each.
struct ExpertViews {
  TensorView a;  // [r, in]
  TensorView b;  // [out, r]
  double scale = 0;
};

/// By target, and then by the model's expert; empty for a target that the adapter leaves alone.
using AdapterViews = std::array<std::vector<ExpertViews>, kTargets>;

/// Throws if an update does not fit the model. `view_of` gives a tensor in memory, or just its outline, to check it.
AdapterViews view_updates(std::span<const Update> updates, const AdapterConfig& config, const ModelSpec& model,
                          Notes& notes,
                          const std::function<TensorView(const AdapterTensor&)>& view_of = &AdapterTensor::outline);

}  // namespace moiety::formats
