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

/// One adapter of one layer. Any target can be left out.
struct Adapter {
  std::array<Lora, kTargets> targets;

  Lora& operator[](Target target) { return targets[static_cast<std::size_t>(target)]; }
  const Lora& operator[](Target target) const { return targets[static_cast<std::size_t>(target)]; }
};

/// Which adapter each token uses: by token, by request, or neither for none. The tensors are i32 or i64, on the
/// layer's device. An id of -1 means none.
struct AdapterChoice {
  TensorView ids;          ///< [T]
  TensorView seg_indptr;   ///< [requests + 1]: request i has tokens seg_indptr[i] up to seg_indptr[i + 1]
  TensorView req_to_lora;  ///< [requests]
  TensorView enabled;      ///< optional, [slots]: tokens of a slot that holds 0 run without an adapter
  TensorView ranks;        ///< optional, [slots]: only so many of a slot's ranks are read
};

/// A layer's adapters, in slots whose numbers are their ids. A change is ordered on its stream: a forward, or a replay
/// of a captured one, sees the old adapter or the new. A call that throws changes nothing.
class AdapterPool {
 public:
  /// Copies the adapter, from any device, strides and float types, into the lowest free slot. Waits for `stream`, to
  /// check that its values are finite.
  int load(const Adapter& adapter, Stream stream = {});
  /// As `load`, into slot `id`, full or free.
  void replace(int id, const Adapter& adapter, Stream stream = {});
  /// Makes slot `id` read the caller's tensors in place, with the weights' dtype and device. The caller keeps them
  /// alive and finite; see `check_finite`.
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

 private:
  Impl* impl_;
};

/// Throws if a value is NaN or infinite: such an adapter would harm other adapters' tokens. Waits for `stream`.
void check_finite(const Adapter& adapter, Stream stream = {});

/// How to read fused adapters whose files cannot tell. By default it is inferred, and a note says how.
struct AdapterLayout {
  enum class Orientation { kStandard, kSwapped };
  enum class Columns { kRankMajor, kGroupedByExpert };
  enum class GateUp { kInterleaved, kHalves };
  std::optional<Orientation> orientation;  ///< of a square target
  std::optional<Columns> columns;          ///< of B
  std::optional<GateUp> gate_up;           ///< the rows of a fused B, for a model that interleaves gate and up
};

}  // namespace moiety
