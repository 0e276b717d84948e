#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "moiety/adapter.hpp"
#include "moiety/batch.hpp"
#include "moiety/config.hpp"
#include "moiety/gradients.hpp"

namespace moiety {

class Communicator;

namespace detail {
class AdapterFiles;
class Checkpoint;
struct PackedParts;
}  // namespace detail

/// How a layer runs. These belong to one layer, never to the process.
struct Options {
  std::string backend = "auto";  ///< or "cuda", "cpu", "reference", or a registered name
  int threads = 0;               ///< on the CPU; 0 for as many as the process may use
  int max_adapters = 256;        ///< slots; 0 for no pool
  int max_rank = 256;            ///< bounds the workspace. An adapter pays for its own rank only
  Hooks hooks;
  /// Apply adapters through the hooks, as for a registered back end, in place of fusing them. It is slower.
  bool adapters_as_hooks = false;
  /// Round the activations to FP8 for the products with FP8 weights. Adapters still see them unrounded. A back end
  /// that is weight-only refuses it.
  bool fp8_activations = false;
  int max_sms = 0;  ///< on a GPU, leaves the other SMs to communication; 0 for all
  /// `workspace_bytes` never exceeds it, and a batch that needs more runs in chunks; 0 for no limit.
  std::size_t max_workspace_bytes = 0;
  /// Shards the routed experts' adapters fully, over the processes that hold the slices of these experts. Each keeps a
  /// slice of the LoRA rank of gate's and up's A, and of down's outputs. A forward then has two all-reduces, so these
  /// processes must make their layers in one order, and then the same calls. Each call checks that.
  std::shared_ptr<Communicator> adapter_group;
};

/// The experts alone, over weights and routing that the caller owns. Weights are read in place by their strides, so
/// they must outlive this object; those that the back end cannot read in place get a copy (see `copied_bytes`).
class Experts {
 public:
  Experts(const ExpertsConfig& config, const ExpertWeights& routed, const ExpertWeights& shared = {},
          const Options& options = {});
  Experts(Experts&&) noexcept;
  Experts& operator=(Experts&&) noexcept;
  ~Experts();

  /// Enough for any batch of up to `tokens` tokens with a routing.
  std::size_t workspace_bytes(std::int64_t tokens) const;
  /// Enough for masked slabs of up to `rows` rows in all.
  std::size_t slab_workspace_bytes(std::int64_t rows) const;
  /// Neither allocates nor synchronises, and can be captured in a CUDA graph. The graph then keeps all that the
  /// experts own alive. Threads may call it at once, each with its own workspace. On a GPU it throws, without running,
  /// if an earlier call has been found to have bad ids.
  void forward(const Batch& batch, Workspace workspace, Stream stream = {}) const;

  /// Why the four calls below throw: hooks, an `adapter_group` or a registered back end. Nothing if they do not.
  std::optional<std::string> why_not_differentiable() const;
  std::size_t saved_bytes(std::int64_t tokens) const;
  /// As `forward`, to the bit, and keeps what a backward needs in `saved_memory`, which has `saved_bytes`. It takes no
  /// slabs and no FP8 input, and the output must not be the input.
  Saved forward_for_backward(const Batch& batch, Workspace saved_memory, Workspace workspace, Stream stream = {}) const;
  std::size_t backward_workspace_bytes(std::int64_t tokens) const;
  /// `batch` is the forward's, with the same values; its output is not read. It keeps the contracts of `forward`, gives
  /// the same bits each time, and may be repeated. It throws if an adapter of the forward's time has been replaced
  /// or unloaded. The caller must not write to the weights, or to an attached adapter, between the two.
  void backward(const Saved& saved, const Batch& batch, const Gradients& gradients, Workspace workspace,
                Stream stream = {}) const;

  AdapterPool& adapters();
  /// Call after writing to the weights, so that any copy of them follows. Captured graphs stay valid.
  void weights_changed(Stream stream = {});
  /// Waits for `stream`, then returns and clears the `Fault` bits that earlier calls set.
  std::uint32_t take_faults(Stream stream = {});

  Device device() const;
  const std::string& backend() const;
  std::size_t copied_bytes() const;

 private:
  friend class detail::AdapterFiles;
  friend class detail::Checkpoint;
  friend struct detail::PackedParts;
  struct Impl;
  std::shared_ptr<Impl> impl_;  // shared with the graphs that capture a call
};

}  // namespace moiety
