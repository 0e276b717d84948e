// All that the layer knows of files: it asks for a layer of a checkpoint or of an adapter, and gets tensors in moiety's
// one layout, whatever layout the files had. model/ and peft/ implement this, on top of io/.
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

/// One version of a checkpoint's files.
class StoredModel;
struct ModelSpec;

/// What an adapter must fit: the family, the layer's number, its sizes and the part that is held.
struct LayerSpec;

/// Under tensor parallelism, the slice of each expert that this process holds.
struct Slices {
  Cut routed;   // of the routed experts' width
  Cut shared;   // of the shared expert's width
  Cut factors;  // of fully sharded adapters: the LoRA rank of gate's and up's A, and the outputs of down's B
};

struct LayerRequest {
  std::filesystem::path folder;
  StoredModel* opened = nullptr;  // the same folder, if the caller has it open and needs that version of its files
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

/// An adapter's factors on the host, aligned and checked to be finite. They cover only the experts and the slices that
/// the layer holds.
struct LoadedFactors {
  Adapter adapter;
  std::vector<Tensor> storage;
  std::vector<std::string> notes;
  std::uint64_t fingerprint = 0;  ///< of the file's values for the whole layer, so the same for every part
};

/// One version of an adapter's files, checked against a model.
class StoredAdapter;
std::shared_ptr<StoredAdapter> open_adapter(const std::filesystem::path& folder, const ModelSpec& model,
                                            const AdapterLayout& layout);
/// The result's notes are about this layer alone. With `hashing_threads` it also takes the fingerprint.
LoadedFactors read_layer_of(StoredAdapter& stored, const LayerSpec& spec, std::optional<int> hashing_threads = {});
/// The notes that concern the adapter as a whole, such as that it names another base model.
std::vector<std::string> notes_on_whole(StoredAdapter& stored);
/// Opens the adapter, reads one layer of it, and gives both kinds of notes.
LoadedFactors load_adapter(const std::filesystem::path& folder, const LayerSpec& spec, const AdapterLayout& layout,
                           std::optional<int> hashing_threads = {});

/// [E, out, in] of a target in the whole layer; zeros if there is no such matrix.
std::array<std::int64_t, 3> whole_shape(const LayerSpec& spec, Target target);
/// Cuts the layer's part out of an adapter that has those whole shapes. The result views `whole` where the part is one
/// range of it, and otherwise holds copies on the host.
LoadedFactors part_of(const Adapter& whole, const LayerSpec& spec, Stream stream);

}  // namespace moiety::formats
