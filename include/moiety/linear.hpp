// A dense product in which each token has its own adapter.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "moiety/experts.hpp"

namespace moiety {

inline constexpr int kMaxOutputs = kTargets;

/// The sizes of a `Linear` that has no weights.
struct LinearShape {
  std::int64_t in = 0;
  std::vector<std::int64_t> outs;
  DType dtype = DType::kBF16;  ///< of the adapters
  Device device;
};

/// One call of a `Linear`. Every tensor is on its device, with any strides.
struct LinearBatch {
  TensorView input;  ///< [T, in], any float type
  AdapterChoice adapters;
  /// [T, out] for each output, of any float type. They may be columns of one tensor, but overlap nothing.
  std::array<TensorView, kMaxOutputs> outputs;
  /// Optional, for `add_update` on a GPU: a cudaEvent_t that follows the base product on another stream. Only the
  /// second half of the update waits for it, so A x runs beside that product.
  void* outputs_ready = nullptr;
};

/// One input and up to kMaxOutputs outputs, such as q, k and v. An adapter's update to output i is
/// `Adapter::targets[i]`, with A [1, r, in] and B [1, out, r].
///
/// Its calls keep the contracts of `Experts::forward`. It runs on the built-in back ends, and takes no hooks, no
/// `fp8_activations` and no `adapter_group`.
class Linear {
 public:
  /// Each of `weights` is [1, out, in], in its own format, and must outlive this object. Messages call the outputs by
  /// their `names`, if there are any.
  explicit Linear(const std::vector<Projection>& weights, const Options& options = {},
                  std::vector<std::string> names = {});
  /// Without weights it has only `add_update`.
  static Linear from_shape(const LinearShape& shape, const Options& options = {}, std::vector<std::string> names = {});
  Linear(Linear&&) noexcept;
  Linear& operator=(Linear&&) noexcept;
  ~Linear();

  /// output = W x + bias + scale * B A x
  void forward(const LinearBatch& batch, Workspace workspace, Stream stream = {}) const;
  /// output += scale * B A x, for outputs that the caller has computed. A row that has no update keeps its bits.
  void add_update(const LinearBatch& batch, Workspace workspace, Stream stream = {}) const;
  /// Enough for either call with up to `tokens` tokens.
  std::size_t workspace_bytes(std::int64_t tokens) const;
  /// Enough for `add_update`, which needs less.
  std::size_t update_workspace_bytes(std::int64_t tokens) const;

  /// Call it before the `forward` or `add_update` that a backward will follow. It needs no memory.
  Saved save() const;
  /// As `Experts::backward`. The batch's outputs are not read.
  void backward(const Saved& saved, const LinearBatch& batch, const LinearGradients& gradients, Workspace workspace,
                Stream stream = {}) const;
  /// The same for `add_update`. The input's gradient is the update's term alone.
  void backward_of_update(const Saved& saved, const LinearBatch& batch, const LinearGradients& gradients,
                          Workspace workspace, Stream stream = {}) const;
  /// Enough for either.
  std::size_t backward_workspace_bytes(std::int64_t tokens) const;

  AdapterPool& adapters();
  /// Call after writing to the weights, so that any copy of them follows. Captured graphs stay valid.
  void weights_changed(Stream stream = {});
  /// If it returns true, the back end has repacked that output's quantised weights, and the caller may free all of
  /// their tensors but the bias. Call it before any other thread uses this object.
  bool release_quantized_weights(int output);
  /// Waits for `stream`, then returns and clears the `Fault` bits that earlier calls set.
  std::uint32_t take_faults(Stream stream = {});

  const LinearShape& shape() const;
  Device device() const;
  const std::string& backend() const;
  std::size_t copied_bytes() const;

 private:
  struct Impl;
  explicit Linear(std::shared_ptr<Impl> impl);
  std::shared_ptr<Impl> impl_;  // shared with the graphs that capture a call
};

}  // namespace moiety
