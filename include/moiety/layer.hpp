#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "moiety/experts.hpp"
#include "moiety/parallel.hpp"
#include "moiety/quantize.hpp"

namespace moiety {

namespace detail {
struct Copies;
struct Failure;
}  // namespace detail

/// Slice `index` of `count` nearly equal ones.
struct Shard {
  int index = 0;
  int count = 1;

  bool operator==(const Shard&) const = default;
};

/// A layer may be a part of the model's. Parts that hold each slice of each expert once add up to the whole.
struct LayerOptions : Options {
  /// The routed experts that this layer holds, in order; empty for all. The others add nothing to the output.
  std::vector<int> local_experts;
  /// The slice of their width I that it holds. Only slice 0 adds down's bias.
  Shard shard;
  /// The same for the shared expert; `shard` by default. Only slice 0 adds its down's bias, and latent_out's.
  std::optional<Shard> shared_shard;
  /// With a group, the three above follow from it, and the layer's output is the whole's.
  ParallelOptions parallel;
};

struct LoadOptions : LayerOptions {
  std::optional<Device> device;  ///< Device::best() by default
  std::optional<DType> dtype;    ///< of plain experts, activations and adapters; the checkpoint's by default
  bool no_combine = false;
  std::optional<QuantizeOptions> quantize;  ///< quantise the routed experts, which must be plain in the checkpoint
};

/// One call of a layer. Every tensor is on its device, with any strides.
struct LayerBatch {
  TensorView input;  ///< [T, H], any float type
  AdapterChoice adapters;
  TensorView output;         ///< [T, H], or [T, k, H] with no_combine; any float type; it may be `input`
  TensorView router_logits;  ///< optional, [T, E]: used in place of the router's product W x and its adapter
  Routing replay;            ///< optional: used in place of the router
  Routing record;            ///< optional: receives the routing, without routed_scaling_factor
  /// For a reduce-scatter: how many of the tokens each rank gets, in order. The output holds this rank's only.
  std::span<const std::int64_t> token_counts;
};

/// A call between its steps. Other work, and steps of other calls, may come between them, in the same order on every
/// rank. Its batch, workspace and layer must outlive it. Steps that are left out run when it is destroyed.
class PendingCall {
 public:
  class Impl;
  explicit PendingCall(std::unique_ptr<Impl> impl);
  PendingCall(PendingCall&&) noexcept;
  PendingCall& operator=(PendingCall&&) noexcept;
  ~PendingCall();

  /// Waits for the tokens, runs this rank's experts, and starts to return the results.
  void run_experts();
  /// Waits for the results, and fills the output.
  void combine();

 private:
  std::unique_ptr<Impl> impl_;  // null if the dispatch did it all
};

struct LoadedAdapter {
  int id;
  std::vector<std::string> notes;  ///< signs that it may not be the adapter that was meant
};

/// An adapter that owns its tensors, on the host. Copies of it share them.
struct HostAdapter : Adapter {
  std::vector<Tensor> storage;
  std::vector<std::string> notes;  ///< as LoadedAdapter's
};

struct WeightUpdate {
  TensorView weight;            ///< one of the float tensors of `Layer::weights()`, or a part of it
  TensorView values;            ///< of the same shape, on any device, of any float type
  std::string name = "weight";  ///< for messages
};

/// A whole MoE block: router, routed experts and shared expert.
class Layer {
 public:
  /// Loads layer `index` of the Hugging Face checkpoint in `folder`, reading nothing else of its weights.
  static Layer load(const std::filesystem::path& folder, int index, const LoadOptions& options = {});
  /// Over weights that the caller owns, as `Experts` is. `weights.routed` holds the local experts only, and
  /// `routed` and `shared` their slices only.
  Layer(const LayerConfig& config, const LayerWeights& weights, const LayerOptions& options = {});
  Layer(Layer&&) noexcept;
  Layer& operator=(Layer&&) noexcept;
  ~Layer();

  /// Loads this layer's part of the PEFT adapter in `folder`, under `id` or else a fresh one.
  LoadedAdapter load_adapter(const std::filesystem::path& folder, std::optional<int> id = {},
                             const AdapterLayout& layout = {}, Stream stream = {});
  /// Reads what `load_adapter` would load, and changes nothing. `adapters()` can then measure it, and load it.
  HostAdapter read_adapter(const std::filesystem::path& folder, const AdapterLayout& layout = {}) const;
  /// A loaded layer's part of an adapter for the whole layer, which is what `adapters()` takes. It may point into
  /// `whole`.
  HostAdapter part_of(const Adapter& whole, Stream stream = {}) const;
  AdapterPool& adapters();

  std::size_t workspace_bytes(std::int64_t tokens) const;
  /// As Experts::forward.
  void forward(const LayerBatch& batch, Workspace workspace, Stream stream = {}) const;
  /// With the layer's own workspace, one call at a time. It allocates for a batch longer than any before it and than
  /// `reserve` was told, and for each graph that captures it. On another stream than the last it waits for the device.
  void forward(const LayerBatch& batch, Stream stream = {});
  void reserve(std::int64_t tokens);
  /// The first step of `forward`: routes, and starts to send the tokens. With a group, the workspace may be empty
  /// outside a CUDA graph's capture.
  PendingCall dispatch(const LayerBatch& batch, Workspace workspace, Stream stream = {}) const;
  /// The router alone: fills `batch.record`, and ignores `batch.output`.
  void route(const LayerBatch& batch, Workspace workspace, Stream stream = {}) const;

  /// These five are as those of `Experts`. A layer with groups is not differentiable either.
  std::optional<std::string> why_not_differentiable() const;
  std::size_t saved_bytes(std::int64_t tokens) const;
  Saved forward_for_backward(const LayerBatch& batch, Workspace saved_memory, Workspace workspace,
                             Stream stream = {}) const;
  std::size_t backward_workspace_bytes(std::int64_t tokens) const;
  void backward(const Saved& saved, const LayerBatch& batch, const LayerGradients& gradients, Workspace workspace,
                Stream stream = {}) const;
  /// Fills `logits`, [T, E] of any float type, with the router's in that forward, after the cap and the bias.
  void logits(const Saved& saved, const TensorView& logits, Stream stream = {}) const;

  const LayerConfig& config() const;
  /// Write to these to update the layer in place, then call `weights_changed`. Quantised tensors that the back end has
  /// repacked are gone from a loaded layer: their views have shapes, and no address.
  const LayerWeights& weights() const;
  void weights_changed(Stream stream = {});
  /// Makes all of the updates between two forwards, on whatever thread or stream. If it throws, it has made none.
  void update_weights(std::span<const WeightUpdate> updates, Stream stream = {});
  std::uint32_t take_faults(Stream stream = {});

  Device device() const;
  const std::string& backend() const;
  /// All memory that the layer owns, bar its adapters and its own workspace.
  std::size_t bytes() const;
  std::size_t copied_bytes() const;

 private:
  friend struct detail::Copies;
  friend struct detail::Failure;
  friend class detail::AdapterFiles;
  friend class detail::Checkpoint;
  struct Impl;
  explicit Layer(std::unique_ptr<Impl> impl);
  std::shared_ptr<Impl> impl_;  // shared with the graphs that capture a call
};

}  // namespace moiety
