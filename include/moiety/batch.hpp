#pragma once

#include <cstdint>
#include <functional>

#include "moiety/adapter.hpp"
#include "moiety/tensor.hpp"

namespace moiety {

struct Routing {
  TensorView ids;      ///< [T, k], i32 or i64; -1 skips
  TensorView weights;  ///< [T, k], any float type
};

/// How many columns of an FP8 input share a scale, unless the whole row does.
inline constexpr int kInputScaleGroup = 128;

/// One call of the experts. Every tensor is on their device, with any strides.
struct Batch {
  TensorView input;  ///< [T, H], any float type; or E4M3, with `input_scales`
  Routing routing;
  AdapterChoice adapters;
  TensorView output;          ///< [T, H], or [T, k, H] with no_combine; any float type; it may be `input`
  TensorView expert_map;      ///< optional, i32 or i64: the local expert for each id, or -1 where it is elsewhere
  TensorView shared_weights;  ///< optional, [T], any float type: scales the shared expert
  TensorView input_scales;    ///< multiply an E4M3 input: [T, 1] or [T, ceil(H / 128)], any float type or E8M0
  /// Masked slabs, in place of `routing`: [E], i32 or i64. The input is E slabs of T / E rows, and the first
  /// slab_counts[e] rows of slab e go to expert e, with weight 1. The other rows of the output are left as they are.
  TensorView slab_counts;
  /// About how many pairs reach these experts, where that is far below T k; 0 if unknown. It affects only the speed.
  std::int64_t expected_pairs = 0;
};

/// What a GPU finds where the CPU would throw. The rows with a bad id become NaN, and a later call throws.
/// kBadAdapterId also stands for a bad `seg_indptr`.
enum Fault : std::uint32_t { kBadExpertId = 1, kBadAdapterId = 2, kOverCapacity = 4 };

/// What a hook sees. For the shared expert k is 1. Rows of skipped pairs hold anything, and are not read afterwards.
struct HookCall {
  const Batch& batch;
  bool shared;        ///< this call is for the shared expert, not the routed ones
  TensorView input;   ///< the projection's: [T, H] for gate and up (before any weight_on_input), [T, k, I] for down
  TensorView values;  ///< f32, to change in place: [T, k, 2I] gate then up ([T, k, I] ungated), or [T, k, H]
  Stream stream;      ///< where the hook's GPU work belongs
};

/// `values` hold the bias and the adapters' terms. `after_down` runs before the routing weights are applied.
struct Hooks {
  std::function<void(const HookCall&)> after_gate_up;
  std::function<void(const HookCall&)> after_down;

  bool any() const { return after_gate_up || after_down; }
};

}  // namespace moiety
