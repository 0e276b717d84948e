// What a backward pass takes and gives. The base weights are frozen, so they get no gradients.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "moiety/adapter.hpp"

namespace moiety {

namespace detail {

/// Which layer ran a forward, in what state, and on what kind of batch.
struct ForwardStamp {
  std::uint64_t layer = 0;
  std::uint64_t weight_changes = 0;
  std::uint64_t pool_changes = 0;
  std::int64_t adapters = 0;
  std::int64_t tokens = 0;
  std::uint64_t form = 0;
};

}  // namespace detail

/// What a forward leaves for its backward. It owns nothing.
struct Saved {
  /// The caller's, as the forward was given it. Its contents may be moved, if this then follows them.
  Workspace memory;
  detail::ForwardStamp stamp;
};

/// Where the gradients of one adapter's factors go. Each view is optional, has its factor's shape, and is of any float
/// type with any strides. It is written whole, with zeros where no token reaches. `Lora::scale` is not read.
///
/// A first axis of 1, for a factor that the experts share, gets the sum over them. If gate and up have the same view as
/// `a`, it gets the sum of both.
struct AdapterGradients {
  int id = 0;
  Adapter factors;
};

/// Of one call of `Experts`. The tensors are of any float type, with any strides. Each result is optional, and overlaps
/// nothing.
struct Gradients {
  TensorView output;                           ///< given; of the output's shape
  TensorView input;                            ///< [T, H]
  TensorView routing_weights;                  ///< [T, k]; 0 for a skipped pair
  TensorView shared_weights;                   ///< [T]
  std::span<const AdapterGradients> adapters;  ///< each id at most once
};

/// As `Gradients`, of one call of a `Layer`.
struct LayerGradients {
  TensorView output;          ///< given
  TensorView logits;          ///< given, optional, [T, E]: of `Layer::logits`, as an auxiliary loss has it
  TensorView input;           ///< [T, H]
  TensorView router_logits;   ///< [T, E], of a batch that has them
  TensorView replay_weights;  ///< [T, k], of a batch that has them
  std::span<const AdapterGradients> adapters;
};

/// As `Gradients`, of one call of a `Linear`.
struct LinearGradients {
  std::array<TensorView, kTargets> outputs;  ///< given; one that is left out counts as zeros
  TensorView input;                          ///< [T, in]
  std::span<const AdapterGradients> adapters;
};

}  // namespace moiety
