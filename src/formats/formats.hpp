// Files to canonical weights: all that the layer knows of them.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "moiety/adapter.hpp"
#include "moiety/config.hpp"
#include "moiety/quantize.hpp"

namespace moiety::formats {

/// What an adapter must fit: the family, the layer's number and its sizes.
struct LayerSpec;

struct LayerRequest {
  std::filesystem::path folder;
  int index = 0;
  Device device;
  std::optional<DType> dtype;          // of plain experts, activations and adapters; the checkpoint's by default
  std::span<const int> local_experts;  // empty for all
  std::optional<QuantizeOptions> quantize;
  int threads = 1;
};

/// Weights are row-major [E, out, in]. Plain gate and up are the halves of one [E, 2I, H] tensor.
struct LoadedLayer {
  LayerConfig config;
  LayerWeights weights;
  std::vector<Tensor> storage;  // what `weights` points into
  std::shared_ptr<const LayerSpec> spec;
};

LoadedLayer load_layer(const LayerRequest& request);

/// On the host, aligned, checked to be finite, and with the local experts only.
struct LoadedFactors {
  Adapter adapter;
  std::vector<Tensor> storage;
  std::vector<std::string> notes;
};

LoadedFactors load_adapter(const std::filesystem::path& folder, const LayerSpec& spec, const AdapterLayout& layout);

}  // namespace moiety::formats
