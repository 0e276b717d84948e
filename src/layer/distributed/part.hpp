// What follows from the options that make a layer one part of a model's.
#pragma once

#include "adapters/pool.hpp"
#include "formats/formats.hpp"
#include "moiety/layer.hpp"

namespace moiety {

/// Throws if the options do not describe a part.
formats::Slices slices_of(const LayerOptions& options);

/// Checks the options likewise, and drops the biases that another part adds.
void keep_to_part(LayerWeights& weights, const LayerOptions& options);

/// `spec` is null for a layer that was made from tensors. `experts` counts those of the whole layer.
std::shared_ptr<const AdapterOrigin> origin_of(const formats::LayerSpec* spec, const LayerOptions& options,
                                               std::int64_t experts);

/// `pool` is the part's.
HostAdapter part_of(const Adapter& whole, const formats::LayerSpec& spec, const AdapterPool::Impl& pool, Stream stream);

}  // namespace moiety
