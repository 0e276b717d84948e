// What `Layer` and `Experts` share when their weights come from a checkpoint.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "core/text.hpp"
#include "formats/formats.hpp"
#include "layer/compute/adapted_runner.hpp"
#include "moiety/layer.hpp"

namespace moiety {

/// For the `part` of a layer that this process holds, and without its files. It checks the options, so that they fail
/// before gigabytes are read.
formats::LayerRequest request_for(int index, const LoadOptions& options, const LayerOptions& part);

/// Frees the quantised tensors that the runners have repacked. Their views in `weights` lose their addresses.
void release_repacked(std::span<AdaptedRunner* const> runners, LayerWeights& weights, std::vector<Tensor>& storage);

/// The pool's errors name an adapter's tensors, but not where they came from.
template <class Step>
auto naming(const std::filesystem::path& folder, Step step) {
  try {
    return step();
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", folder.string(), error.what());
  }
}

}  // namespace moiety
