// Every layout comes down to this: for each target and expert, two views into the file and a scale.
#pragma once

#include <array>
#include <set>
#include <string>
#include <vector>

#include "formats/stored_adapter.hpp"

namespace moiety::formats {

/// Undefined where the adapter leaves the expert alone. A factor that experts share has the same view in each.
struct ExpertViews {
  TensorView a;  // [r, in]
  TensorView b;  // [out, r]
  double scale = 0;
};

/// By target, and then by the model's expert; empty for a target that the adapter leaves alone.
using AdapterViews = std::array<std::vector<ExpertViews>, kTargets>;

/// Throws if an update does not fit the model.
AdapterViews view_updates(std::span<const Update> updates, const AdapterConfig& config, const ModelSpec& model,
                          const AdapterLayout& asked, std::set<std::string>& notes);

}  // namespace moiety::formats
