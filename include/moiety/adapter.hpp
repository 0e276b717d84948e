#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "moiety/tensor.hpp"

namespace moiety {

/// The matrices that an adapter can change.
enum class Target {
  kGate,
  kUp,
  kDown,
  kSharedGate,
  kSharedUp,
  kSharedDown,
  kRouter,
  kSharedExpertGate,  ///< RouterWeights::shared_gate
  kLatentIn,
  kLatentOut,
};
inline constexpr int kTargets = 10;
/// "gate", "up", "down", "shared_gate", "shared_up", "shared_down", "router", "shared_expert_gate", "latent_in" or
/// "latent_out".
std::string_view name_of(Target target);

/// The update scale * B A. A first axis of 1 serves every expert and is stored once. Gate and up that are given the
/// same view as `a`, with the same scale, store and multiply it once.
struct Lora {
  TensorView a;  ///< [E or 1, r, in]
  TensorView b;  ///< [E or 1, out, r]
  float scale = 1;

  bool defined() const { return a.defined() || b.defined(); }
};

/// The layer, experts and slices that an adapter was read or cut for.
struct AdapterOrigin;

/// One adapter of one layer. Any target can be left out.
struct Adapter {
  std::array<Lora, kTargets> targets;
  /// Set by `Layer::read_adapter` and `part_of`, so that no other layer or part takes the result.
  std::shared_ptr<const AdapterOrigin> origin;

  Lora& operator[](Target target) { return targets[static_cast<std::size_t>(target)]; }
  const Lora& operator[](Target target) const { return targets[static_cast<std::size_t>(target)]; }
};

/// Which adapter each token uses: by token, by request, or neither for none. The tensors are i32 or i64, on the
/// layer's device. An id of -1 means none.
struct AdapterChoice {
  TensorView ids;          ///< [T]
  TensorView seg_indptr;   ///< [requests + 1]: request i has tokens seg_indptr[i] up to seg_indptr[i + 1]
  TensorView req_to_lora;  ///< [requests]
  TensorView enabled;      ///< optional, indexed by id: tokens of an id that holds 0 run without an adapter
  TensorView ranks;        ///< optional, indexed by id: that adapter is read only up to this LoRA rank
};

/// A layer's adapters, by id. A change comes wholly before or after each forward, on whatever thread or stream, and has
/// finished on the device when it returns. A call that throws changes nothing.
class AdapterPool {
 public:
  /// Copies the adapter, from any device, strides and float types, and returns an id that the pool has never used.
  int load(const Adapter& adapter, Stream stream = {});
  /// As `load`, under `id`, in place of any adapter that has it. That is an id below `capacity()`, or one that `load`
  /// has returned.
  void replace(int id, const Adapter& adapter, Stream stream = {});
  /// As `replace`, but reads the caller's tensors in place. They have the weights' dtype and device, and the caller
  /// keeps them alive.
  void attach(int id, const Adapter& adapter, Stream stream = {});
  void unload(int id, Stream stream = {});

  int capacity() const;
  std::vector<int> ids() const;
  /// The memory that `load` would take for this adapter. Only the shapes and the views' identities are read.
  std::size_t bytes_for(const Adapter& adapter) const;
  /// The memory that the loaded adapters take.
  std::size_t bytes() const;

  class Impl;
  explicit AdapterPool(Impl& impl) : impl_(&impl) {}
  Impl& impl() const { return *impl_; }

 private:
  Impl* impl_;
};

/// Throws if a value is NaN or infinite, which would make the adapter's own tokens NaN. Waits for `stream`.
void check_finite(const Adapter& adapter, Stream stream = {});

/// How to read fused adapters whose files cannot tell. Without the option that settles it, such a file is refused.
struct AdapterLayout {
  enum class Orientation { kStandard, kSwapped };
  enum class Columns { kRankMajor, kGroupedByExpert };
  enum class GateUp { kInterleaved, kHalves };
  enum class PairOrder { kUpFirst, kDownFirst };
  std::optional<Orientation> orientation;  ///< of a square target
  std::optional<Columns> columns;          ///< of B
  std::optional<GateUp> gate_up;           ///< the rows of a fused B, for a model that interleaves gate and up
  std::optional<PairOrder> pair_order;     ///< of ungated experts' two fused pairs; the first is under "base_layer"
};

}  // namespace moiety
