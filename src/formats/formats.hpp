// Files to canonical weights: all that the layer knows of them.
#pragma once

#include <array>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/cut.hpp"
#include "moiety/adapter.hpp"
#include "moiety/config.hpp"
#include "moiety/quantize.hpp"

namespace moiety::formats {

class Folder;

/// What an adapter must fit: the family, the layer's number, its sizes and the part that is held.
struct LayerSpec;

/// What a part of a layer holds of its experts.
struct Slices {
  Cut routed;   // of their width
  Cut shared;   // of the shared expert's
  Cut factors;  // of fully sharded adapters: the ranks of gate's and up's A, and the outputs of down's B
};

struct LayerRequest {
  std::filesystem::path folder;
  Folder* opened = nullptr;  // the same folder, if the caller has it open and needs that version of its files
  int index = 0;
  Device device;
  std::optional<DType> dtype;          // of plain experts, activations and adapters; the checkpoint's by default
  std::span<const int> local_experts;  // empty for all
  Slices slices;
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
/// The routed experts of each MoE layer of the checkpoint.
int count_experts(const std::filesystem::path& folder);

/// On the host, aligned, checked to be finite, and with the layer's part only.
struct LoadedFactors {
  Adapter adapter;
  std::vector<Tensor> storage;
  std::vector<std::string> notes;
  std::uint64_t fingerprint = 0;  ///< of the file's values for the whole layer, so the same for every part
};

/// One version of an adapter's files, checked against a model.
class StoredAdapter;
std::shared_ptr<StoredAdapter> open_adapter(const std::filesystem::path& folder, const LayerSpec& any_layer,
                                            const AdapterLayout& layout);
/// Its notes are about this layer alone. With `hashing_threads` it also takes the fingerprint.
LoadedFactors read_layer_of(StoredAdapter& stored, const LayerSpec& spec, std::optional<int> hashing_threads = {});
std::vector<std::string> notes_on_whole(StoredAdapter& stored);
/// The three above in one.
LoadedFactors load_adapter(const std::filesystem::path& folder, const LayerSpec& spec, const AdapterLayout& layout,
                           std::optional<int> hashing_threads = {});

/// [E, out, in] of a target in the whole layer; zeros if there is no such matrix.
std::array<std::int64_t, 3> whole_shape(const LayerSpec& spec, Target target);
/// The layer's part of an adapter that has those shapes: views of it where they will do, and else copies on the host.
LoadedFactors part_of(const Adapter& whole, const LayerSpec& spec, Stream stream);

}  // namespace moiety::formats
